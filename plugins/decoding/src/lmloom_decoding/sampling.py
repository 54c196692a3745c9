"""Ancestral sampling."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_decoding.processors import MinP


@attrs.frozen
class Sampling(lmloom.Decoder):
    """Draws each token from the model's distribution, after temperature, top-k, top-p and min-p.

    They act on log-probabilities, so they mean the same for every projection, and a token that
    the model rules out is never drawn.
    """

    temperature: float = lmloom.option(1.0, "Below 1 sharpens, and 0 is greedy.", at_least=0)
    top_k: int | None = lmloom.option(None, "Keep so many likeliest tokens.", at_least=1)
    top_p: float = lmloom.option(1.0, "Keep the fewest that sum to this.", above=0, at_most=1)
    min_p: float = lmloom.option(
        0.0, "Keep those with this share of the top probability.", at_least=0, at_most=1
    )

    def choose(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        return self._draw(log_probs, [generator])

    def choose_separately(self, log_probs: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        if type(self).choose is not Sampling.choose:
            return super().choose_separately(log_probs, generators)
        return self._draw(log_probs, generators)

    def _draw(self, log_probs: Tensor, generators: Sequence[torch.Generator | None]) -> Tensor:
        """Draw with one generator for all rows, or with one for each.

        With exponential noise, the argmax of p / noise has the distribution p.
        """
        if self.temperature == 0:
            return log_probs.argmax(-1)
        probabilities = self.distribution(log_probs)
        noise = torch.empty_like(probabilities)
        for part, generator in zip(noise.chunk(len(generators)), generators, strict=True):
            part.exponential_(generator=generator)
        return (probabilities / noise).argmax(-1)

    def log_odds_bound(self, log_odds: Tensor) -> Tensor:
        cuts = self.top_p < 1 or self.min_p or (self.top_k or math.inf) < len(log_odds)
        whole = self.temperature > 0 and not cuts
        return log_odds / self.temperature if whole else super().log_odds_bound(log_odds)

    def distribution(self, log_probs: Tensor) -> Tensor:
        """The probabilities that `choose` draws from, at a temperature above 0."""
        scores = log_probs if self.temperature == 1 else self._tempered(log_probs)
        if self.top_k is None and self.top_p == 1:
            return self._probabilities(scores)
        ranked, order = scores.sort(dim=-1, descending=True, stable=True)
        ranked, order = ranked[:, : self.top_k], order[:, : self.top_k]
        if self.top_p < 1:
            enough = ranked.softmax(-1).cumsum(-1)[:, :-1] >= self.top_p * (1 - 1e-6)  # rounding
            ranked[:, 1:].masked_fill_(enough, -math.inf)
        return torch.zeros_like(scores).scatter(-1, order, self._probabilities(ranked))

    def _tempered(self, log_probs: Tensor) -> Tensor:
        """With the best at 0 and a divisor that the type can hold, no score can become NaN."""
        gaps, limits = log_probs - log_probs.amax(-1, keepdim=True), torch.finfo(log_probs.dtype)
        return gaps / min(max(self.temperature, limits.tiny), limits.max)

    def _probabilities(self, scores: Tensor) -> Tensor:
        kept = MinP(p=self.min_p).adjust_log_probs(scores, ()) if self.min_p else scores
        return kept.softmax(-1)
