"""What training minimises, and what evaluation reports."""

from __future__ import annotations

import abc
import math
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lmloom._interfaces.batch import Batch, Loss
from lmloom._interfaces.blueprint import Blueprint
from lmloom._interfaces.part import Part
from lmloom._interfaces.projection import Projection

if TYPE_CHECKING:
    from lmloom._network.network import Network
    from lmloom._spec.schema import Spec


class Objective(Part):
    """Says how wrong a model is on a batch. Implement `loss`.

    The other methods suit any objective that trains a model to predict the next token.
    """

    kind = "objective"

    @abc.abstractmethod
    def loss(self, model: Network, batch: Batch) -> Loss:
        """The summed loss and its number of terms, never a mean."""

    def prepare(self, model: Network, batch: Batch, done: float) -> Iterable[Batch]:
        """The batches to train on in place of `batch`, one update each.

        `done` is the share of the run that is over, from 0 to 1.
        """
        return [batch]

    def build(self, blueprint: Blueprint) -> nn.Module | None:
        """Weights of the objective's own, which `loss` finds at `model.objective`."""
        return None

    def conflicts(self, spec: Spec) -> Iterable[str]:
        if spec.encoder.direction == "bidirectional":
            yield "a bidirectional encoder sees the next token, so it cannot learn to predict it"

    def measure(self, model: Network, batch: Batch) -> dict[str, Tensor]:
        """Sums over one held-out batch. The core adds them up for `figures`."""
        hidden, targets = batch.pick(model.encode(batch)), batch.pick(batch.targets)
        log_probs = model.token_log_probs(hidden, targets)
        sums = {"nats": -log_probs.sum(), "zeros": log_probs.isneginf().sum()}
        if type(model.spec.projection).loss is not Projection.loss:
            sums["projection_loss"] = model.loss(hidden, targets).total
        return sums

    def figures(self, totals: Mapping[str, float]) -> dict[str, Any]:
        """What `eval` reports, from the sums and the text's `tokens`, `words` and `bytes`."""
        nats, tokens = totals["nats"], totals["tokens"]
        figures = {
            "tokens": tokens,
            "bytes": totals["bytes"],
            "loss": nats / tokens,
            "perplexity": _exp(nats / tokens),
            "word_perplexity": _exp(nats / totals["words"]),
            "bits_per_byte": nats / math.log(2) / totals["bytes"],
            "zero_probability_tokens": round(totals["zeros"]),
        }
        if "projection_loss" in totals:
            figures["projection_loss"] = totals["projection_loss"] / tokens
        return figures

    def criterion(self, figures: Mapping[str, Any]) -> float:
        """The figure whose lowest value picks the best checkpoint and stops training early."""
        return float(figures.get("projection_loss", figures["loss"]))


def _exp(power: float) -> float:
    return math.inf if power > math.log(sys.float_info.max) else math.exp(power)
