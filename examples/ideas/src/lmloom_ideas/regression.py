"""Regression on a text or a pair, as for the relatedness scores of SICK (Marelli et al. 2014)."""

from typing import Any

import attrs
import torch
from torch import Tensor

import lmloom


@attrs.frozen(kw_only=True)
class Regression(lmloom.Head):
    """Predicts the number in a table's label column, by least squares."""

    outputs = "scores"
    metrics = ("pearson",)

    def targets(self, example: lmloom.Example) -> list[float]:
        return [float(label) for label in example.targets]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:  # outputs: [rows, 1]
        return (outputs[:, 0] - targets).square()

    def answer(self, outputs: Tensor) -> dict[str, Any]:
        return {"score": outputs.item()}

    def figures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        """Pearson's r is undefined if either side is constant, and then counts as 0."""
        r = torch.stack([outputs[:, 0], targets]).corrcoef()[0, 1]
        return {"pearson": r.nan_to_num(0).item()}
