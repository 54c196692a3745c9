"""Distributions to tokens."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._inference.frontier import Frontier, Hypothesis


class Decoder(Part):
    """Chooses the tokens of generated text. Implement `choose`, and `search` to look ahead."""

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
            ids = self.choose(frontier.log_probs(), generator).tolist()
            chosen = frontier.extend(range(len(ids)), ids)
            yield from chosen
            frontier.advance(chosen)
