"""From messages to the ids that transformers' `apply_chat_template` gives, and who said which.

Two characters that the conversation lacks do the work. A shield breaks up any special token that a
message spells, so that it stays text. A mark follows each message, to show where the template put
it. The marks cut the text into segments, and each message must be found in its own.
"""

import bisect
import collections
import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

import lmloom
from lmloom_chat.sandbox import render

Message = Mapping[str, Any]
Messages = Sequence[Message]
Segments = dict[int, str]  # The text that leads up to each message's mark, and at last the `_REST`.

_REST = -1
_PRIVATE = range(0xF0000, 0x110000)  # code points
_REASONING = ("reasoning_content", "reasoning", "thinking")  # Templates differ on its name.
_WORD = re.compile(r"\w+|\S")
_CLOSING_TAG = re.compile(r"</\w+>|\[/\w+\]|<\w+\|>")

PLAIN = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

_PIECE = re.compile(r"(?s)<[^<>\s]*>|\w+|.")  # A tag or a word is never half of a prompt.


class Draft:
    """One conversation, shielded. Unless it is `strict`, the template may leave anything out."""

    def __init__(self, source: str, tokenizer: lmloom.Tokenizer, messages: Messages) -> None:
        used = set(json.dumps(messages, ensure_ascii=False, default=str) + source)
        unused = [*itertools.islice((c for c in map(chr, _PRIVATE) if c not in used), 2)]
        if len(unused) < 2:
            raise lmloom.LmloomError("the conversation has every character of private use")
        self.source, self.tokenizer, (self.shield, self.mark) = source, tokenizer, unused
        self.names = {symbol: name for name, symbol in tokenizer.special_ids.items()}
        self.strict = all(message.get("strict", True) for message in messages)
        self._given, self._joint = messages, self._joint_of(messages)
        self.messages: list[dict[str, Any]] = self._shielded([*map(self._prepared, messages)])
        if self.strict and any(message.get("tool_calls") for message in messages):
            self._parse_arguments()
        self._marked = [*map(self._with_mark, range(len(messages)))]
        self._headers: dict[str, str] = {}

    def prompt(self) -> str:
        """The text after which the assistant answers."""
        if self.strict:
            segments = self._segments(self._marked, prompt=True)
            for number, key in self._losses(segments, training=False).items():
                raise self.refusal(number, key, training=False)
        return self._render(self.messages, prompt=True)

    def transcript(self) -> Segments:
        """The text to learn from."""
        segments = self._segments(self._marked)
        if self.strict and self._losses(segments, training=True):
            restored = self._restored(segments)
            for number, key in self._losses(restored, training=True).items():
                raise self.refusal(number, key, training=True)
            return restored
        if "".join(segments.values()) != self._render(self.messages):
            raise lmloom.LmloomError(
                "the model's chat template rewrites these messages, so that the assistant's words "
                "cannot be told from the rest"
            )
        return segments

    def header(self, number: int) -> str:
        """What a prompt has after the message before that one."""
        if (role := self.messages[number - 1]["role"]) not in self._headers or role == "assistant":
            self._headers[role] = self._segments(self._marked[:number], prompt=True)[_REST]
        return self._headers[role]

    def refusal(self, number: int, key: str, *, training: bool) -> lmloom.LmloomError:
        role = self.messages[number]["role"]
        what = f"text of message {number + 1}, whose role is {role}"
        if key != "content":
            what = f'"{key}" of message {number + 1}'
        advice = "To train on what it does show, set data.strict = false."
        if key in _REASONING or role == "system":
            advice = f'To go without it, add "{role if key == "content" else key}" to data.ignore.'
        problem = f"the model's chat template leaves out the {what}"
        return lmloom.LmloomError(f"{problem}. {advice}" if training else problem)

    # What a template has left out, and how it is put back

    def _losses(self, segments: Segments, *, training: bool) -> dict[int, str]:
        """The key whose text is missing, for each message that is not all there."""
        following = dict(itertools.pairwise(segments))
        losses = {}
        for number, message in enumerate(self.messages):
            segment, content = segments.get(number, ""), message["content"]
            learned = training and _is_scored(self._given[number])
            if message["role"] == "assistant" and not learned:
                content = _CLOSING_TAG.split(content)[-1]  # A model may forget how it reasoned.
            around = segment + segments[following[number]] if number in segments else ""
            if not shows(segment, content):
                losses[number] = "content"
            elif not all(shows(around, text) for text in calls_of(message)):
                losses[number] = "tool_calls"
            elif learned and not shows(segment, answer_of(message)):
                losses[number] = next(filter(self._given[number].get, _REASONING))
            elif number not in segments and (learned or message["content"].strip()):
                losses[number] = "content"
        return losses

    def _restored(self, segments: Segments) -> Segments:
        """A template that is made for prompts may show a text only while it is the latest."""
        scored = [number for number, message in enumerate(self._given) if _is_scored(message)]
        lost = self._losses(segments, training=True)
        if scored and lost.keys() - scored and (last := scored[-1]) - 1 in segments:
            asked = self._segments(self._marked[:last], prompt=True)
            later = itertools.dropwhile(lambda item: item[0] != last, segments.items())
            segments = dict([*[*asked.items()][:-1], *later]) if last in segments else segments
        for number in self._losses(segments, training=True).keys() & scored & segments.keys():
            segments = segments | {number: self._as_latest(number)}
        return segments

    def _as_latest(self, number: int) -> str:
        """An answer's segment when nothing follows it, or else the answer as it was given."""
        message = self.messages[number]
        segment = self._segments(self._marked[: number + 1]).get(number, "")
        if shows(segment, message["content"]):
            return segment
        blank = message | {"content": f"{self.mark}{number}{self.mark}"}
        lead = self._segments([*self._marked[:number], blank]).get(number, "")
        # A template that closes the reasoning by itself leaves no place for the answer's own.
        clashes = any(tag in lead for tag in _CLOSING_TAG.findall(message["content"]))
        return segment if clashes else lead + message["content"].strip()

    # Rendering

    def _render(self, messages: Messages, *, prompt: bool = False) -> str:
        roles = {"bos_token": self.tokenizer.bos, "eos_token": self.tokenizer.eos}
        usual = {role: self.names.get(symbol, "") for role, symbol in roles.items()}
        named = getattr(self.tokenizer, "template_tokens", None) or usual
        given = {"messages": messages, "add_generation_prompt": prompt}
        return render(self.source, {**named, **given, "tools": None, "documents": None})

    def _segments(self, marked: Messages, *, prompt: bool = False) -> Segments:
        """A message that is shown twice ends at its first mark."""
        *parts, rest = re.split(
            rf"{self.mark}(\d+){self.mark}", self._render(marked, prompt=prompt)
        )
        segments: Segments = {}
        pending = ""
        for text, number in zip(parts[::2], map(int, parts[1::2]), strict=True):
            pending += text
            if number not in segments:
                segments[number], pending = pending, ""
        return segments | {_REST: pending + rest}

    def _with_mark(self, number: int) -> dict[str, Any]:
        """The mark comes before any spaces at the end, which a template may trim.

        In a message that only calls tools, it follows the name of the last.
        """
        message, mark = self.messages[number], f"{self.mark}{number}{self.mark}"
        if self.strict and not message["content"] and (calls := message.get("tool_calls")):
            function = _function(calls[-1])
            named = {**function, "name": f"{function['name']}{mark}"}
            return message | {"tool_calls": [*calls[:-1], _with_function(calls[-1], named)]}
        words = message["content"].rstrip() or message["content"]
        return message | {"content": words + mark + message["content"][len(words) :]}

    def _joint_of(self, messages: Messages) -> str:
        """What the template puts between two parts of a content, or a line end if it knows none."""
        if any("parts" in message for message in messages):
            parts = [{"type": "text", "text": self.mark}] * 2
            with contextlib.suppress(lmloom.LmloomError):
                text = self._render([{"role": "user", "content": parts}], prompt=True)
                if found := re.search(rf"{self.mark}(\s*){self.mark}", text):
                    return found[1]
        return "\n"

    def _prepared(self, given: Message) -> dict[str, Any]:
        """A message in the form that templates are written for."""
        message = {key: given[key] for key in given if key not in ("parts", "strict", "weight")}
        if parts := given.get("parts"):
            message["content"] = self._joint.join(parts)
        calls = given.get("tool_calls") or []
        if not (isinstance(calls, list) and all("name" in _function(call) for call in calls)):
            raise lmloom.LmloomError('"tool_calls" must be a list of calls, each with a "name"')
        if self.strict and (reasoning := _reasoning(given)):
            message |= dict.fromkeys(_REASONING, reasoning)
        return message

    def _parse_arguments(self) -> None:
        """OpenAI's are a string of JSON, which most templates would quote again. A few need it."""
        parsed = [
            message | {"tool_calls": [*map(_with_parsed_arguments, message["tool_calls"])]}
            if message.get("tool_calls")
            else message
            for message in map(self._prepared, self._given)
        ]
        with contextlib.suppress(lmloom.LmloomError):
            self._render(shielded := self._shielded(parsed))
            self.messages = shielded

    def _shielded(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._shielded(key): self._shielded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._shielded, value)]
        if not isinstance(value, str):
            return value
        pieces = self.tokenizer.split_at_special(value)
        return "".join(p if isinstance(p, str) else self.shield.join(self.names[p]) for p in pieces)


def shows(rendered: str, text: str) -> bool:
    """Whether every word and sign of a text is there. A template may space or move them."""
    if text.strip() in rendered:
        return True
    words, place = _WORD.findall(text), 0
    for word in words:
        if (place := rendered.find(word, place)) < 0:
            return collections.Counter(words) <= collections.Counter(_WORD.findall(rendered))
        place += len(word)
    return True


def answer_of(message: Message) -> str:
    """Its reasoning, and then its content."""
    return f"{_reasoning(message)}\n{message['content']}"


def calls_of(message: Message) -> Iterator[str]:
    """The names, keys and values of its tool calls."""
    for function in map(_function, message.get("tool_calls") or ()):
        yield from _leaves([function["name"], function.get("arguments")])


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from _leaves([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)


def _reasoning(message: Message) -> str:
    return "\n".join(dict.fromkeys(message[key] for key in _REASONING if message.get(key)))


def _is_scored(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _function(call: Any) -> Mapping[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _with_function(call: Mapping[str, Any], function: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**call, "function": function} if "function" in call else function


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = _function(call)
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(function.get("arguments", ""))
        return _with_function(call, {**function, "arguments": arguments})
    return call


@attrs.frozen
class Jinja(lmloom.Part):
    """The template that came with the model's tokenizer, which runs in a sandbox.

    A model that has none gets a plain one: BOS, and then each message under the name of its role.
    An EOS ends each of the assistant's. Text that a template leaves out is put back, or refused.
    """

    kind = "chat_template"

    def source(self, tokenizer: lmloom.Tokenizer) -> str:
        return getattr(tokenizer, "chat_template", "") or PLAIN

    def prompt(self, tokenizer: lmloom.Tokenizer, messages: Messages) -> list[int]:
        """The ids after which the assistant answers."""
        draft = Draft(self.source(tokenizer), tokenizer, messages)
        return _Tokens(draft, draft.prompt()).ids

    def transcript(
        self, tokenizer: lmloom.Tokenizer, messages: Messages
    ) -> tuple[list[int], dict[int, range]]:
        """The ids, and the places of each of the assistant's messages, by its number.

        They begin where a prompt would have ended, and include the token that ends the turn.
        """
        draft = Draft(self.source(tokenizer), tokenizer, messages)
        segments = draft.transcript()
        text = "".join(segments.values())
        ends = dict(zip(segments, itertools.accumulate(map(len, segments.values())), strict=True))
        tokens, turns = _Tokens(draft, text), {}
        for number, following in itertools.pairwise(segments):
            if (message := draft.messages[number])["role"] == "assistant":
                start = ends[number] - len(_own_words(draft, segments, number))
                count, stop = tokens.closing(ends[number], ends[following])
                if draft.strict and not all(shows(text[start:stop], t) for t in calls_of(message)):
                    raise draft.refusal(number, "tool_calls", training=True)
                turns[number] = range(tokens.before(start), count)
        return tokens.ids, turns

    def ending(self, tokenizer: lmloom.Tokenizer) -> int:
        """The id with which the assistant ends its turn."""
        probe = [
            {"role": role, "content": "Hello", "strict": False} for role in ("user", "assistant")
        ]
        ids, turns = self.transcript(tokenizer, probe)
        last = [ids[turn[-1]] for turn in turns.values() if turn]
        return last[0] if last and last[0] in tokenizer.special_ids.values() else tokenizer.eos


def _own_words(draft: Draft, segments: Segments, number: int) -> str:
    """The end of an answer's segment, from where a prompt would have left off.

    A prompt may go on with text that this turn lacks, such as "<think>". Whatever the answer
    happens to share with that text is still the answer.
    """
    segment, answer = segments[number], answer_of(draft.messages[number])
    if number - 1 not in segments:
        return segment[max(len(segment) - len(answer.strip()), 0) :]
    if segment.startswith(header := draft.header(number)):
        return segment.removeprefix(header)
    pieces = _PIECE.findall(header)
    common = pieces[: _shared(pieces, _PIECE.findall(segment))]
    starts = [*itertools.accumulate(map(len, common), initial=0)]
    whole = (start for start in reversed(starts) if shows(segment[start:], answer))
    return segment[next(whole, starts[-1]) :]


class _Tokens:
    """The ids of a rendered text, and which of them a place in that text has."""

    def __init__(self, draft: Draft, text: str) -> None:
        self._draft, self._pieces = draft, draft.tokenizer.split_at_special(text)
        self._ids = self._tokenized(self._pieces)
        spelled = (
            piece if isinstance(piece, str) else draft.names[piece] for piece in self._pieces
        )
        self._starts = [*itertools.accumulate(map(len, spelled), initial=0)]
        self._firsts = [*itertools.accumulate(map(len, self._ids), initial=0)]
        self.ids = [symbol for run in self._ids for symbol in run]

    def before(self, place: int) -> int:
        """How many tokens lie wholly before it."""
        return self._cut(place)[0]

    def closing(self, end: int, limit: int) -> tuple[int, int]:
        """The tokens and the characters up to the special token that closes a message.

        If none does, they reach to the token that has the message's last character.
        """
        special, tokenizer = [*self._special(end, limit)], self._draft.tokenizer
        stops = [i for i in special if self._pieces[i] in (tokenizer.eos, *tokenizer.stop_ids)]
        if special:
            after = (stops or special)[0] + 1
            return self._firsts[after], self._starts[after]
        count, rest = self._cut(end)
        missing = sum(len(tokenizer.vocabulary[symbol]) for symbol in rest)
        while missing > 0 and count < len(self.ids):
            count, missing = count + 1, missing - len(tokenizer.vocabulary[self.ids[count]])
        return count, end

    def _cut(self, place: int) -> tuple[int, list[int]]:
        """The number of tokens that lie wholly before it, and ids for the text that remains."""
        index = min(bisect.bisect_right(self._starts, place), len(self._pieces)) - 1
        if not isinstance(piece := self._pieces[index], str):
            return self._firsts[index], []
        cut = [*self._pieces[max(index - 1, 0) : index], piece[: place - self._starts[index]]]
        ids = self._tokenized(cut)[-1]
        count = _shared(ids, self._ids[index])
        return self._firsts[index] + count, ids[count:]

    def _special(self, start: int, stop: int) -> Iterator[int]:
        first, last = (bisect.bisect_left(self._starts, place) for place in (start, stop))
        return (i for i in range(first, min(last, len(self._pieces))) if i % 2)

    def _tokenized(self, pieces: Sequence[str | int]) -> list[list[int]]:
        bare = [p.replace(self._draft.shield, "") if isinstance(p, str) else p for p in pieces]
        return self._draft.tokenizer.tokenize_around(bare)


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that they have in common."""
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
