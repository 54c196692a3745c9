"""Messages between a user and an assistant, and what turns them into ids."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

import attrs

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.example import Example
from lmloom._interfaces.tokenizer import Tokenizer

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


@attrs.frozen
class Conversation(Example):
    """`messages`, of which the assistant's are scored. Make one with `Conversation.of`.

    With `answers`, each is a rival way to go on from the messages, and it alone is scored.
    `texts` and `targets` have the same words without their roles.
    """

    messages: tuple[Message, ...] = attrs.field(kw_only=True, hash=False)
    answers: tuple[tuple[Message, ...], ...] = attrs.field(default=(), kw_only=True, hash=False)

    @classmethod
    def of(
        cls,
        messages: Iterable[Mapping[str, Any]],
        answers: Iterable[Iterable[Mapping[str, Any]]] = (),
        **others: Any,
    ) -> Self:
        """From OpenAI's messages. It raises if one is malformed. `others` are as for `Example`."""
        if not (checked := _checked(messages)):
            raise LmloomError("a conversation needs a message")
        rivals = tuple(map(_checked, answers))
        asked = [each for each in checked if rivals or each["role"] != "assistant"]
        targets = [
            _words(m for m in each if m["role"] == "assistant") for each in rivals or [checked]
        ]
        return cls(_words(asked), targets, messages=checked, answers=rivals, **others)

    @property
    def prompt(self) -> tuple[Message, ...]:
        """What the last answer, or one that is yet to come, answers."""
        answered = not self.answers and self.messages[-1]["role"] == "assistant"
        return self.messages[:-1] if answered else self.messages


class ChatTemplate(Protocol):
    """A part of the kind "chat_template". The core uses the default one."""

    def transcript(
        self, tokenizer: Tokenizer, messages: Sequence[Message]
    ) -> tuple[list[int], dict[int, range]]:
        """The ids, and the places of each of the assistant's messages, by its number."""

    def prompt(self, tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
        """The ids after which the assistant answers."""

    def ending(self, tokenizer: Tokenizer) -> int:
        """The id with which it ends its turn."""


def _words(messages: Iterable[Message]) -> str:
    return "\n".join(each["content"] for each in messages)


def _checked(messages: Iterable[Mapping[str, Any]]) -> tuple[Message, ...]:
    if isinstance(messages, str | Mapping):
        raise LmloomError('expected a list of messages, as [{"role": "user", "content": "Hello"}]')
    return tuple(_message(each, f"message {number}") for number, each in enumerate(messages, 1))


def _message(given: object, name: str) -> Message:
    if not isinstance(given, Mapping):
        raise LmloomError(f'{name} must have a "role" and "content", and is {_shown(given)}')
    role, content = given.get("role"), given.get("content")
    if (word := str(role).strip().lower()) not in _ROLES:
        raise LmloomError(f"{name} has the role {_shown(role)}. {suggest(word, _ROLES)}")
    if isinstance(content, list) and all(_is_text(part) for part in content):
        content = "".join(part["text"] for part in content)
    if content is None and given.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise LmloomError(f"the content of {name} must be text, and is {_shown(content)}")
    others = {key: value for key, value in given.items() if value is not None}
    return others | {"role": _ROLES[word], "content": content}


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _shown(value: object) -> str:
    return json.dumps(value, default=repr)[:40]
