"""Projections that can give a symbol probability exactly zero."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_projections import simplex

_probabilities: Callable[..., Tensor] = simplex.Probabilities.apply
_loss: Callable[..., Tensor] = simplex.Loss.apply


@attrs.frozen
class Entmax(lmloom.Projection):
    """alpha-entmax, exact. It is softmax at alpha = 1, sparse above, and sparsemax at 2.

    The right token may get nothing, which makes the perplexity infinite. So it trains on a loss of
    its own, checkpoints follow that, and `eval` adds figures that stay finite.
    """

    alpha: float = lmloom.option(1.5, "Higher is sparser.", at_least=1, at_most=2)
    epsilon: float = lmloom.option(1e-5, "Added to each probability for ε-perplexity.", above=0)

    def log_probs(self, logits: Tensor) -> Tensor:
        if self.alpha == 1:
            return logits.log_softmax(-1)
        p = _probabilities(_rows(logits), self.alpha).view(logits.shape)
        return p.masked_fill(p == 0, 1).log().masked_fill(p == 0, -math.inf)  # 1 keeps out 0 / 0

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.alpha == 1:
            own_entropy = torch.special.entr(targets).sum(-1) if targets.is_floating_point() else 0
            return super().loss(logits, targets) - own_entropy
        targets = _rows(targets) if targets.is_floating_point() else targets.flatten()
        return _loss(_rows(logits), targets, self.alpha).view(logits.shape[:-1])

    def measure(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        log_probs, entr = self.log_probs(logits), torch.special.entr
        nats = -log_probs.gather(-1, targets[:, None])[:, 0]
        p, right = log_probs.exp(), (-nats).exp()
        smoothed = (right + self.epsilon) / (1 + self.epsilon * p.shape[-1])
        # Of the divergence from the one-hot, the wrong symbols' terms sum to (1 - right) ln 2 / 2.
        divergence = entr((1 + right) / 2) - entr(right) / 2 + (1 - right) * math.log(2) / 2
        return {
            "nats": nats.sum(),
            "zeros": nats.isinf().sum(),
            "projection_loss": self.loss(logits, targets).sum(),
            "epsilon_nats": -smoothed.log().sum(),
            "sparsemax_score": (right + (1 - p.square().sum(-1)) / 2).sum(),
            "jensen_shannon": divergence.sum(),
        }

    def figure_directions(self) -> Mapping[str, str]:
        return {
            **super().figure_directions(),
            "epsilon_perplexity": "lower",
            "jensen_shannon": "lower",
        }

    def figures(self, totals: Mapping[str, float]) -> dict[str, Any]:
        return super().figures(totals) | {
            "epsilon_perplexity": math.exp(totals["epsilon_nats"] / totals["rows"]),
            "jensen_shannon": totals["jensen_shannon"] / totals["rows"],
        }

    def log_odds_bound(self, gaps: Tensor) -> Tensor:
        return gaps if self.alpha == 1 else super().log_odds_bound(gaps)


@attrs.frozen
class Sparsemax(Entmax):
    """The point of the simplex nearest to the logits: max(x - threshold, 0). It is 2-entmax."""

    alpha: float = attrs.field(default=2.0, init=False, repr=False)


def _rows(values: Tensor) -> Tensor:
    """Half precision cannot place a threshold, so it is widened."""
    return values.reshape(-1, values.shape[-1]).to(torch.promote_types(values.dtype, torch.float32))
