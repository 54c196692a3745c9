"""Observers of a training run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
from torch import Tensor

from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._model.network import Network


@attrs.define(kw_only=True)
class Progress:
    """Where a run stands. The counts include what was done before a resume.

    `grad_norm` is that of the latest gradient, before it was clipped.
    """

    model: Network
    steps: int
    step: int = 0
    tokens: int = 0
    flops: float | None = 0.0
    seconds: float = 0.0
    history: list[dict[str, Any]] = attrs.Factory(list)
    folder: Path | None = None
    grad_norm: Tensor | None = None


class Callback(Part):
    """Hears what happens in training, and as a rule changes nothing. Every method is optional.

    What it gives to `lmloom.report` joins the next row of the history, as a mean.
    """

    kind = "callback"

    changes_training: bool = False
    """It does more than watch, as by editing gradients, and so is part of the run's experiment."""

    def on_start(self, progress: Progress) -> None:
        """Before the first step, also on resuming."""

    def on_gradients(self, progress: Progress) -> None:
        """Before each update, when each weight's `grad` is what the optimizer will get."""

    def on_step(self, progress: Progress) -> None:
        """After each step."""

    def on_evaluate(self, progress: Progress) -> None:
        """After each validation, whose figures are in the last row of the history."""

    def on_save(self, progress: Progress) -> None:
        """After each checkpoint."""

    def on_end(self, progress: Progress) -> None:
        """When training stops, for whatever reason."""
