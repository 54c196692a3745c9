"""From messages to the ids that transformers' `apply_chat_template` gives, and who said which."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence

import attrs

import lmloom
from lmloom_chat.draft import Draft, Messages, Segments, answer_of, calls_of, shows

PLAIN = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

_PIECE = re.compile(r"(?s)<[^<>\s]*>|\w+|.")  # A tag or a word is never half of a prompt.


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
