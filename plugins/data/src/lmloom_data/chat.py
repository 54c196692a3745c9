"""Conversations, in the forms in which people keep them."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

import lmloom
from lmloom_data.encoding import encoding_option

Messages = list[Any]

_WHOLE = ("messages", "conversations", "conversation")
_EXCHANGES = {  # What is asked, and where its answer may be.
    "instruction": ("output", "response"),
    "prompt": ("completion", "response", "answer"),
    "question": ("answer", "response"),
}
_SHAREGPT = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}


@attrs.frozen(kw_only=True)
class Chat(lmloom.ExampleData):
    """Conversations, of which only the assistant's turns are scored.

    A record has OpenAI's `messages`, ShareGPT's `conversations`, Alpaca's `instruction`, `input`
    and `output`, a `prompt` and a `completion`, or a `question` and an `answer`. Any may have a
    `system` message beside them. For reinforcement learning, the last answer may be left out.
    """

    outputs = "tokens"
    implies = {"model": {"end_prompt": False}}  # noqa: RUF012

    unlabelled: Any = attrs.field(default=None, init=False, repr=False)
    encoding: str = encoding_option()

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Conversation]:
        for source in sources:
            for record in lmloom.records(source, self.encoding, columns=self._columns(source)):
                if record.get("tools"):
                    warnings.warn(
                        f'{source.name}: "tools" are left out of the prompts', stacklevel=1
                    )
                yield conversation(source, record, _messages(record))

    def text_of(self, example: lmloom.Example) -> str:
        assert isinstance(example, lmloom.Conversation)
        return "".join(f"{m['role'].capitalize()}:\n{m['content']}\n\n" for m in example.messages)

    def _columns(self, source: lmloom.Source) -> dict[str, str] | None:
        """CSV is read only if its header has a question and its answer."""
        if source.suffix not in (".csv", ".tsv"):
            return None
        for names in ([asked, answer] for asked in _EXCHANGES for answer in _EXCHANGES[asked]):
            if lmloom.column_names(source, self.encoding, having=names):
                return dict.fromkeys(names, "")
        raise lmloom.LmloomError(f'{source.name} needs columns such as "prompt" and "completion"')


def conversation(
    source: lmloom.Source,
    record: lmloom.Record,
    messages: Messages,
    answers: Sequence[Messages] = (),
) -> lmloom.Conversation:
    if record.get("system") and not any(_role(each) == "system" for each in messages[:1]):
        messages = [{"role": "system", "content": record.text("system")}, *messages]
    place = {"file": source.name, "lines": (record.line,) * max(len(answers), 1)}
    try:
        return lmloom.Conversation.of(messages, answers, fields=record.fields, **place)
    except lmloom.LmloomError as error:
        record.fail(str(error))


def turns(record: lmloom.Record, name: str, role: str) -> Messages:
    """Under that name there are messages, or one, or just the words of one with that `role`."""
    if isinstance(value := record.get(name), list | Mapping):
        return [*map(_from_sharegpt, value if isinstance(value, list) else [value])]
    return [{"role": role, "content": record.text(name)}]


def _messages(record: lmloom.Record) -> Messages:
    if name := _first(record, _WHOLE):
        if not isinstance(record.get(name), list):
            record.fail(f'"{name}" must be a list of messages')
        return turns(record, name, "user")
    if not (asked := _first(record, _EXCHANGES)):
        known = ", ".join(f'"{each}"' for each in (*_WHOLE[:2], *_EXCHANGES))
        record.fail(f"expected one of {known}, and found {', '.join(record.fields) or 'nothing'}")
    messages = turns(record, asked, "user")
    if (
        asked == "instruction"
        and (more := _first(record, ("input", "context")))
        and record.text(more)
    ):
        messages = [{"role": "user", "content": f"{record.text(asked)}\n\n{record.text(more)}"}]
    if answer := _first(record, _EXCHANGES[asked]):
        is_number = isinstance(value := record.get(answer), int | float)
        messages += (
            [{"role": "assistant", "content": str(value)}]
            if is_number
            else turns(record, answer, "assistant")
        )
    return [*_history(record), *messages]


def _history(record: lmloom.Record) -> Iterator[dict[str, Any]]:
    """Alpaca's earlier rounds."""
    rounds = record.get("history") or []
    if not (isinstance(rounds, list) and all(isinstance(r, list) and len(r) == 2 for r in rounds)):
        record.fail('"history" must be a list of pairs, each a question and its answer')
    for pair in rounds:
        yield from (
            {"role": r, "content": c} for r, c in zip(("user", "assistant"), pair, strict=True)
        )


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or "from" not in message:
        return message
    role = str(message["from"]).lower()
    return {"role": _SHAREGPT.get(role, role), "content": message.get("value")}


def _role(message: Any) -> str:
    return str(message.get("role")).lower() if isinstance(message, Mapping) else ""


def _first(record: lmloom.Record, names: Iterable[str]) -> str | None:
    return next((name for name in names if name in record), None)
