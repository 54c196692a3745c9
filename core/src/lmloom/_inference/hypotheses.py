"""Texts as they are written, token by token: how each is spelled, and when it ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import attrs

from lmloom._interfaces.tokenizer import Tokenizer

Finish = Literal["eos", "stop", "length"]

_LOOK_BACK = 4  # tokens that can change how the next is spelled, as by a space between words


@attrs.frozen(kw_only=True, eq=False)
class Hypothesis:
    """A continuation of prompt number `prompt`: its `parent`, and one more token.

    `length` and `log_prob` cover the new tokens, an EOS included. `finish` is None if it can grow.
    The tokens so far are `prompt_ids`, which have no BOS, and then `ids`.
    """

    prompt: int
    prompt_ids: tuple[int, ...] = attrs.field(default=(), repr=False)
    length: int = 0
    log_prob: float = 0.0
    finish: Finish | None = None
    parent: Hypothesis | None = attrs.field(default=None, repr=False)
    _recent: tuple[int, ...] = ()  # the last few tokens
    _piece: bytes = b""  # what the last one spells
    _tail: bytes = b""  # as much of the text's end as could begin a stop string

    @property
    def ids(self) -> tuple[int, ...]:
        """The new tokens, an EOS included."""
        return tuple(step._recent[-1] for step in self._lineage())

    @property
    def recent(self) -> tuple[int, ...]:
        """The last few tokens, after which the next is spelled. They may be the prompt's."""
        return self._recent

    def spelled(self, since: int = 0) -> bytes:
        """The text of the new tokens, without the first `since` of them."""
        return b"".join([step._piece for step in self._lineage(since)])

    def _lineage(self, since: int = 0) -> list[Hypothesis]:
        """The hypotheses longer than `since` that led to this one, ending with it."""
        line, step = [], self
        while step.length > since and step.parent:
            line.append(step)
            step = step.parent
        return line[::-1]


class Speller:
    """Makes hypotheses, which end at `max_tokens`, at one of the ids `ends`, or at a stop string.

    A text of its `own` has no space at its start to join it to the prompt.
    """

    def __init__(
        self, tokenizer: Tokenizer, max_tokens: int, stop: Sequence[bytes | int], *, own: bool
    ) -> None:
        self._tokenizer, self._max_tokens, self._own = tokenizer, max_tokens, own
        stop_ids = [end for end in stop if isinstance(end, int)]
        self.ends = frozenset((tokenizer.eos, *tokenizer.stop_ids, *stop_ids))
        self.stop_strings = [end for end in stop if not isinstance(end, int)]

    def root(self, number: int, prompt: Sequence[int]) -> Hypothesis:
        ids = tuple(prompt)
        recent = () if self._own else ids[-_LOOK_BACK:]
        return Hypothesis(prompt=number, prompt_ids=ids, recent=recent)

    def child(self, parent: Hypothesis, symbol: int, log_prob: float) -> Hypothesis:
        decode, recent = self._tokenizer.decode_bytes, (*parent._recent, symbol)
        piece = b"" if symbol in self.ends else decode(recent)[len(decode(parent._recent)) :]
        tail, stops = parent._tail + piece, self.stop_strings
        finish: Finish | None = None
        if symbol in self.ends:
            finish = "eos"
        elif stops and any(stop in tail for stop in stops):
            finish = "stop"
        elif parent.length + 1 == self._max_tokens:
            finish = "length"
        return Hypothesis(
            prompt=parent.prompt,
            prompt_ids=parent.prompt_ids,
            length=parent.length + 1,
            log_prob=parent.log_prob + log_prob,
            finish=finish,
            parent=parent,
            recent=recent[-_LOOK_BACK:],
            piece=piece,
            tail=_unsettled(tail, stops) if stops else b"",
        )


def _unsettled(text: bytes, stops: Sequence[bytes]) -> bytes:
    """The longest end of `text` that a stop string starts with."""
    starts = (stop[:size] for stop in stops for size in range(1, len(stop)))
    return max((start for start in starts if text.endswith(start)), key=len, default=b"")
