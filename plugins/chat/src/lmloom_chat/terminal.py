"""A conversation in the terminal. Ctrl-C ends an answer or drops a line, and Ctrl-D leaves."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import lmloom

Messages = Sequence[Mapping[str, Any]]

Write = Callable[[str], object]


class Assistant:
    """A model that answers conversations, with the `options` of `generate`."""

    def __init__(
        self, model: lmloom.Model, options: Mapping[str, Any], draft: str | None = None
    ) -> None:
        self.model, self.engine = model, lmloom.Engine(model, draft=draft)
        self._template = lmloom.chat_template(model.spec)
        stop = [*options.get("stop", ()), self._template.ending(model.tokenizer)]
        self.options = {**options, "stop": stop, "bos": False, "reply": True}
        self.answers([])  # A wrong option is refused before the first message.

    def prompt(self, messages: Messages, **keywords: Any) -> list[int]:
        return self._template.prompt(self.model.tokenizer, [*map(dict, messages)], **keywords)

    def whole_prompt(self, messages: Messages, **keywords: Any) -> list[int]:
        """The prompt's ids. A conversation that the model cannot see whole is refused."""
        ids, spec = self.prompt(messages, **keywords), self.model.spec
        if len(ids) > spec.model.context and not spec.encoder.recurrent:
            raise lmloom.LmloomError(
                f'the conversation that ends in "{messages[-1]["content"][-30:]}" has '
                f"{len(ids):,} tokens, and this model's context is {spec.model.context:,}"
            )
        return ids

    def answers(self, talks: Sequence[lmloom.Conversation]) -> list[lmloom.Generation]:
        prompts: list[Any] = [
            self.whole_prompt(talk.messages, **talk.keywords_for(self._template)) for talk in talks
        ]
        return self.model.generate(prompts, draft=self.engine.drafter, **self.options)


def converse(
    assistant: Assistant, messages: list[dict[str, Any]]
) -> Iterator[list[dict[str, Any]]]:
    """Yields the messages whenever the user has added one. The caller appends the answer."""
    for line in _lines():
        question = {"role": "user", "content": line}
        if sys.stdin.isatty() and not _fits(assistant, messages, question):
            continue
        messages.append(question)
        if dropped := _make_room(assistant, messages):
            _say(f"(The context is full, so the model forgets its {dropped} earliest messages.)")
        yield messages


def answer(assistant: Assistant, messages: list[dict[str, Any]], write: Write) -> lmloom.Generation:
    """Stream an answer. Ctrl-C ends it between two tokens, so that the cache stays whole."""
    request = assistant.engine.submit(assistant.whole_prompt(messages), **assistant.options)
    with _noting_interrupts() as interrupted:
        while not (request.done or interrupted.is_set()):
            write(assistant.engine.step()[request])
    assistant.engine.cancel(request)
    return request.result()


def _lines() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (`input` then has a history, and the arrow keys.)
        _say("Ctrl-C ends an answer, and Ctrl-D the conversation.")
    while True:
        try:
            line = input("\n> " if typed else "")
            if line.strip():
                yield line
        except KeyboardInterrupt:
            if not typed:
                raise
            _say("\n(Ctrl-D leaves.)")
        except EOFError:
            if typed:
                _say("")
            return


def _fits(assistant: Assistant, messages: list[dict[str, Any]], question: dict[str, Any]) -> bool:
    """A question that is too long by itself does not end the conversation."""
    system = [message for message in messages if message["role"] == "system"]
    try:
        assistant.whole_prompt([*system, question])
    except lmloom.LmloomError as error:
        _say(f"(That was not sent: {error}.)")
        return False
    return True


def _make_room(assistant: Assistant, messages: list[dict[str, Any]]) -> int:
    """The oldest rounds go until half is free, so that the cache will serve several more turns."""
    spec, before = assistant.model.spec, len(messages)
    context, first = spec.model.context, int(messages[0]["role"] == "system")
    room = context - min(assistant.options["max_tokens"], context // 4)
    if not spec.encoder.recurrent and len(assistant.prompt(messages)) > room:
        while messages[first + 1 :] and len(assistant.prompt(messages)) > context // 2:
            del messages[first : first + 2]
    return before - len(messages)


@contextlib.contextmanager
def _noting_interrupts() -> Iterator[threading.Event]:
    interrupted = threading.Event()
    usual = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, usual)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
