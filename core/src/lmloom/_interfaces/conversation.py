"""Messages between a user and an assistant, and what turns them into ids."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import attrs

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.data import Example
from lmloom._interfaces.tokenizer import Tokenizer

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_WEIGHTS = ("weight", "loss_weight", "loss_mask", "loss", "train", "training")
_ON_OR_OFF = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_UNSUPPORTED = ("function_call", "images", "audio", "train_detail", "training_detail")
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")


@attrs.frozen
class Conversation(Example):
    """`messages`, of which the assistant's are scored. Make one with `Conversation.of`.

    A message with `"weight": 0` is context only. With `answers`, each is a rival way to go on from
    the messages, and it alone is scored. `texts` and `targets` have the same words without their
    roles.
    """

    messages: tuple[Message, ...] = attrs.field(kw_only=True, hash=False)
    answers: tuple[tuple[Message, ...], ...] = attrs.field(default=(), kw_only=True, hash=False)
    # Why its answers must not be scored, such as a label that marks them. It still makes a prompt.
    _unscorable: str = attrs.field(default="", kw_only=True, alias="_unscorable")

    @classmethod
    def of(
        cls,
        messages: Iterable[Mapping[str, Any]],
        answers: Iterable[Iterable[Mapping[str, Any]]] = (),
        **others: Any,
    ) -> Self:
        """Make one from OpenAI's messages, or raise for a bad one. `others` go to `Example`."""
        if not (checked := _checked(messages)):
            raise LmloomError("a conversation needs a message")
        rivals = tuple(map(_checked, answers))
        asked = [message for message in checked if rivals or not is_scored(message)]
        targets = [_words(filter(is_scored, answer)) for answer in rivals or [checked]]
        return cls(_words(asked), targets, messages=checked, answers=rivals, **others)

    @property
    def prompt(self) -> tuple[Message, ...]:
        """What the last answer, or one that is yet to come, answers."""
        answered = not self.answers and self.messages[-1]["role"] == "assistant"
        return self.messages[:-1] if answered else self.messages

    def _versions(self) -> Iterator[tuple[Message, ...]]:
        """The whole conversation with each of its answers. Rivals share unscored messages."""
        if self._unscorable:
            raise LmloomError(self._unscorable)
        context: Sequence[Message] = self.messages
        if self.answers:
            context = [message | {"weight": 0} for message in context]
        return ((*context, *answer) for answer in self.answers or [()])


class ChatTemplate(Protocol):
    """A part of the kind "chat_template". The core uses the default one.

    It raises if it cannot show all of a message, unless that message has `"strict": False`.
    """

    def transcript(
        self, tokenizer: Tokenizer, messages: Sequence[Message]
    ) -> tuple[list[int], dict[int, range]]:
        """The ids, and the places of each of the assistant's messages, by its number."""

    def prompt(self, tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
        """The ids after which the assistant answers."""

    def ending(self, tokenizer: Tokenizer) -> int:
        """The id with which it ends its turn."""


def is_scored(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _words(messages: Iterable[Message]) -> str:
    keys = (*_REASONING, "content")
    return "\n".join(message[key] for message in messages for key in keys if key in message)


def _checked(messages: Iterable[Mapping[str, Any]]) -> tuple[Message, ...]:
    if isinstance(messages, str | Mapping):
        raise LmloomError('expected a list of messages, as [{"role": "user", "content": "Hello"}]')
    return tuple(_message(given, f"message {number}") for number, given in enumerate(messages, 1))


def _message(given: object, name: str) -> Message:
    if not isinstance(given, Mapping):
        raise LmloomError(f'{name} must have a "role" and "content", and is {_shown(given)}')
    message = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    word = str(role).strip().lower()
    if word not in _ROLES:
        raise LmloomError(f"{name} has the role {_shown(role)}. {suggest(word, _ROLES)}")
    message["role"] = _ROLES[word]
    if parts := message.pop("parts", None):  # A message that was checked before may have them.
        if not isinstance(parts, list) or "\n".join(map(str, parts)) != message.get("content"):
            raise LmloomError(f'{name} has "parts". Give them as its "content".')
        message["content"] = parts
    for key in _UNSUPPORTED:
        if message.get(key):
            raise LmloomError(f'{name} has "{key}", which lmloom cannot use')
    if isinstance(message.get("content"), list):
        _join_parts(message, name)
    if any(map(message.get, ("tool_calls", *_REASONING))):
        message.setdefault("content", "")
    for key in ("content", *(key for key in _REASONING if key in message)):
        if not isinstance(text := message.get(key), str):
            raise LmloomError(f"the {key} of {name} must be text, and is {_shown(text)}")
    try:
        json.dumps(message, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise LmloomError(f"{name} has half of a surrogate pair") from None
    return _weighted(message, name)


def _join_parts(message: Message, name: str) -> None:
    """Join a content's parts. Several also stay as `parts`, for a template to join itself."""
    texts = []
    for part in message["content"]:
        given = part if isinstance(part, Mapping) else {"text": part}
        kind = given.get("type") or "text"
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise LmloomError(f"{name} has a part of type {_shown(kind)}, which is not text")
        if not isinstance(text := given.get(kind) or given.get("text"), str):
            raise LmloomError(f"a part of {name} has no text: {_shown(part)}")
        if kind in _TEXT_PARTS:
            texts.append(text)
        else:
            message[kind] = f"{message[kind]}\n{text}" if message.get(kind) else text
    message["content"] = "\n".join(texts)
    if len(texts) > 1:
        message["parts"] = texts


def _weighted(message: Message, name: str) -> Message:
    """Turn whichever key says that an answer is not to be learned into `"weight": 0`."""
    is_answer, learned = message["role"] == "assistant", True
    for key in (key for key in _WEIGHTS if key in message):
        value = message.pop(key)
        weight = _ON_OR_OFF.get(str(value).strip().lower())
        if weight is None:
            raise LmloomError(f'the "{key}" of {name} must be 0 or 1, and is {_shown(value)}')
        if weight and not is_answer:
            raise LmloomError(
                f'{name} has "{key}": {_shown(value)}, but only the assistant\'s turns are scored. '
                f'To go without that key, add "{key}" to data.ignore.'
            )
        learned &= weight
    return message | {"weight": 0} if is_answer and not learned else message


def _shown(value: object) -> str:
    return json.dumps(value, default=repr)[:40]
