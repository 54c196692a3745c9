"""From messages to the ids that transformers' `apply_chat_template` gives, and who said which.

Two characters that the conversation lacks do the work. A shield breaks up any special token that a
message spells, so that it stays text. A mark follows each message, to show where the template put
it.
"""

import bisect
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

import lmloom
from lmloom_chat.sandbox import render

Messages = Sequence[Mapping[str, Any]]

PLAIN = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

_PRIVATE = range(0xF0000, 0x110000)  # code points


@attrs.frozen
class Jinja(lmloom.Part):
    """The template that came with the model's tokenizer, which runs in a sandbox.

    A model that has none gets a plain one: BOS, and then each message under the name of its role.
    An EOS ends each of the assistant's.
    """

    kind = "chat_template"

    def source(self, tokenizer: lmloom.Tokenizer) -> str:
        return getattr(tokenizer, "chat_template", "") or PLAIN

    def prompt(self, tokenizer: lmloom.Tokenizer, messages: Messages) -> list[int]:
        """The ids after which the assistant answers."""
        draft = _Draft(self.source(tokenizer), tokenizer, messages)
        return _Tokens(draft, draft.render(draft.messages, prompt=True)).ids

    def transcript(
        self, tokenizer: lmloom.Tokenizer, messages: Messages
    ) -> tuple[list[int], dict[int, range]]:
        """The ids, and the places of each of the assistant's messages, by its number.

        They begin where a prompt would have ended, and include the token that ends the turn.
        """
        draft = _Draft(self.source(tokenizer), tokenizer, messages)
        text, ends = draft.with_ends()
        tokens, turns = _Tokens(draft, text), {}
        limits = [*sorted(ends.values()), len(text) + 1]
        for number, end in ends.items():
            if messages[number]["role"] == "assistant":
                if number - 1 in ends:
                    before = ends[number - 1]
                    start = before + _shared(draft.header(number), text[before:end])
                else:
                    start = max(end - len(draft.messages[number]["content"].strip()), 0)
                limit = limits[bisect.bisect_right(limits, end)]
                turns[number] = range(tokens.before(start), tokens.closing(end, limit))
        return tokens.ids, turns

    def ending(self, tokenizer: lmloom.Tokenizer) -> int:
        """The id with which the assistant ends its turn."""
        probe = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
        ids, turns = self.transcript(tokenizer, probe)
        last = [ids[turn[-1]] for turn in turns.values() if turn]
        return last[0] if last and last[0] in tokenizer.special_ids.values() else tokenizer.eos


class _Draft:
    """One conversation, shielded."""

    def __init__(self, source: str, tokenizer: lmloom.Tokenizer, messages: Messages) -> None:
        used = set(json.dumps(messages, ensure_ascii=False, default=str) + source)
        unused = [*itertools.islice((c for c in map(chr, _PRIVATE) if c not in used), 2)]
        if len(unused) < 2:
            raise lmloom.LmloomError("the conversation has every character of private use")
        self.source, self.tokenizer, (self.shield, self.mark) = source, tokenizer, unused
        self.names = {symbol: name for name, symbol in tokenizer.special_ids.items()}
        self.messages: list[dict[str, Any]] = self._shielded([*messages])
        self._headers: dict[str, str] = {}

    def render(self, messages: Messages, *, prompt: bool = False) -> str:
        roles = {"bos_token": self.tokenizer.bos, "eos_token": self.tokenizer.eos}
        usual = {role: self.names.get(symbol, "") for role, symbol in roles.items()}
        named = getattr(self.tokenizer, "template_tokens", None) or usual
        given = {"messages": messages, "add_generation_prompt": prompt}
        return render(self.source, {**named, **given, "tools": None, "documents": None})

    def with_ends(self) -> tuple[str, dict[int, int]]:
        """The text, and where in it each message ends. A template may leave some out."""
        marked = [self._marked(number) for number in range(len(self.messages))]
        parts = re.split(rf"{self.mark}(\d+){self.mark}", self.render(marked))
        if (text := "".join(parts[::2])) != self.render(self.messages):
            raise lmloom.LmloomError(
                "the model's chat template rewrites these messages, so that the assistant's words "
                "cannot be told from the rest"
            )
        ends = itertools.accumulate(map(len, parts[::2]))
        return text, dict(zip(map(int, parts[1::2]), ends, strict=False))

    def header(self, number: int) -> str:
        """What a prompt has after the message before that one."""
        if (role := self.messages[number - 1]["role"]) not in self._headers:
            prompt = self.render(
                [*self.messages[: number - 1], self._marked(number - 1)], prompt=True
            )
            self._headers[role] = prompt.rpartition(self.mark)[2]
        return self._headers[role]

    def _marked(self, number: int) -> dict[str, Any]:
        """The mark comes before any spaces at the end, which a template may trim."""
        message = self.messages[number]
        words = message["content"].rstrip() or message["content"]
        rest = message["content"][len(words) :]
        return message | {"content": f"{words}{self.mark}{number}{self.mark}{rest}"}

    def _shielded(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._shielded(key): self._shielded(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._shielded, value)]
        if not isinstance(value, str):
            return value
        pieces = self.tokenizer.split_at_special(value)
        return "".join(p if isinstance(p, str) else self.shield.join(self.names[p]) for p in pieces)


class _Tokens:
    """The ids of a rendered text, and which of them a place in that text has."""

    def __init__(self, draft: _Draft, text: str) -> None:
        self._draft, self._pieces = draft, draft.tokenizer.split_at_special(text)
        self._ids = self._tokenized(self._pieces)
        spelled = (each if isinstance(each, str) else draft.names[each] for each in self._pieces)
        self._starts = [*itertools.accumulate(map(len, spelled), initial=0)]
        self._firsts = [*itertools.accumulate(map(len, self._ids), initial=0)]
        self.ids = [symbol for each in self._ids for symbol in each]

    def before(self, place: int) -> int:
        """How many tokens lie wholly before it."""
        index = min(bisect.bisect_right(self._starts, place), len(self._pieces)) - 1
        if not isinstance(piece := self._pieces[index], str):
            return self._firsts[index]
        cut = [*self._pieces[max(index - 1, 0) : index], piece[: place - self._starts[index]]]
        return self._firsts[index] + _shared(self._tokenized(cut)[-1], self._ids[index])

    def closing(self, end: int, limit: int) -> int:
        """The number of tokens up to the special one that closes a message, if one does."""
        special, tokenizer = [*self._special(end, limit)], self._draft.tokenizer
        stops = [i for i in special if self._pieces[i] in (tokenizer.eos, *tokenizer.stop_ids)]
        return self._firsts[(stops or special)[0] + 1] if special else self.before(end)

    def _special(self, start: int, stop: int) -> Iterator[int]:
        first, last = (bisect.bisect_left(self._starts, each) for each in (start, stop))
        return (i for i in range(first, min(last, len(self._pieces))) if i % 2)

    def _tokenized(self, pieces: Sequence[str | int]) -> list[list[int]]:
        bare = [p.replace(self._draft.shield, "") if isinstance(p, str) else p for p in pieces]
        return self._draft.tokenizer.tokenize_around(bare)


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that they have in common."""
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
