"""Distributions to tokens."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import attrs
import torch
from torch import Tensor

from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._inference.frontier import Frontier

Finish = Literal["eos", "stop", "length"]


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

    def _lineage(self, since: int = 0) -> list[Hypothesis]:
        """The hypotheses longer than `since` that led to this one, ending with it."""
        line, step = [], self
        while step.length > since and step.parent:
            line.append(step)
            step = step.parent
        return line[::-1]

    def spelled(self, since: int = 0) -> bytes:
        return b"".join(step._piece for step in self._lineage(since))


class Processor(Part):
    """Changes the next token's distribution, under any decoder. Override either method.

    Each gets [hypotheses, vocabulary], and returns that shape.
    """

    kind = "processor"

    def adjust_logits(self, logits: Tensor, hypotheses: Sequence[Hypothesis]) -> Tensor:
        """Before the projection."""
        return logits

    def adjust_log_probs(self, log_probs: Tensor, hypotheses: Sequence[Hypothesis]) -> Tensor:
        """After it, and after earlier processors. The core normalises the result."""
        return log_probs


class Decoder(Processor):
    """Chooses the tokens of generated text. Implement `choose`, and `search` to look ahead.

    It is also the last of the processors, and so can see the tokens so far.
    """

    kind = "decoder"

    @abc.abstractmethod
    def choose(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        """An id for each row of `log_probs`, [rows, vocabulary]. Draw from `generator` alone."""

    def log_odds_bound(self, log_odds: Tensor) -> Tensor:
        """The most that ln(p(y) / p(x)) can be in `choose`, given the most in the model."""
        return torch.full_like(log_odds, math.inf)

    def search(self, frontier: Frontier, generator: torch.Generator | None) -> Iterator[Hypothesis]:
        """Yield hypotheses as they become certain. The last for each prompt is its answer."""
        while frontier.live:
            ids = self.choose(frontier.log_probs(), generator)
            chosen = frontier.extend(range(len(ids)), ids)
            frontier.advance(chosen)
            yield from chosen
