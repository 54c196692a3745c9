"""Logits to the probability simplex."""

import abc
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmloom._interfaces.encoder import Blueprint
from lmloom._interfaces.part import Part


class Projection(Part):
    """Turns logits into a distribution. Implement `log_probs`."""

    kind = "projection"

    @abc.abstractmethod
    def log_probs(self, logits: Tensor) -> Tensor:
        """Log-probabilities over the last dimension. An impossible symbol gets -inf."""

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The training loss of each row of `logits`, by default the cross-entropy.

        `targets` holds an id for each row, or a distribution of the same shape as `logits`.
        """
        log_probs = self.log_probs(logits)
        if targets.is_floating_point():
            return -(targets * log_probs.masked_fill(targets == 0, 0)).sum(-1)
        rows = log_probs.reshape(-1, logits.shape[-1])  # Unlike a gather, this fuses if compiled.
        return F.nll_loss(rows, targets.flatten(), reduction="none").view(targets.shape)

    @property
    def has_own_loss(self) -> bool:
        """Whether `loss` is something other than the cross-entropy."""
        return type(self).loss is not Projection.loss

    @property
    def is_softmax(self) -> bool:
        """True promises that `log_probs` is exactly `log_softmax`, and may spare it the call."""
        return False

    def measure(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Sums over some held-out rows and their target ids. The core adds them up."""
        log_probs = self.log_probs(logits)
        right, norms = log_probs.gather(-1, targets[:, None])[:, 0], log_probs.exp().norm(dim=-1)
        sums = {"nats": -right.sum(), "zeros": right.isneginf().sum()}
        # Finite for every projection, and so the figure by which dense and sparse ones compare.
        sums["sparsemax_score"] = (right.exp() + (1 - norms.square()) / 2).sum()
        if self.has_own_loss:
            sums["projection_loss"] = self.loss(logits, targets).sum()
        return sums

    def figures(self, totals: Mapping[str, float]) -> dict[str, Any]:
        """What `eval` reports beside the objective's figures, from the sums over `rows` rows."""
        figures: dict[str, Any] = {"zero_probability_tokens": round(totals["zeros"])}
        figures["sparsemax_score"] = totals["sparsemax_score"] / totals["rows"]
        if self.has_own_loss:
            figures["projection_loss"] = totals["projection_loss"] / totals["rows"]
        return figures

    def figure_directions(self) -> Mapping[str, str]:
        return {"sparsemax_score": "higher", "projection_loss": "lower"}

    def log_odds_bound(self, gaps: Tensor) -> Tensor:
        """The most that ln(p(y) / p(x)) can be if y's logit exceeds x's by at most `gaps`."""
        return torch.full_like(gaps, math.inf)

    def build(self, blueprint: Blueprint) -> nn.Module | None:
        """For a projection with weights, a module that takes over the step to the logits.

        Its `forward(hidden, head)` gets [rows, width] and the output layer as a function. A
        learned temperature returns `head(hidden) / self.temperature`; a mixture of softmaxes
        calls `head` for each component and returns the logarithm of the mixture.
        """
        return None
