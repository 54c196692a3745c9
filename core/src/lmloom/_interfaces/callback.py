"""Observers of a training run: callbacks, and the meter that counts its FLOPs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.network import Network
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.part import Part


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
    """Whether it does more than watch, as by editing gradients, and so is part of the run."""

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


class FlopMeter(Part):
    """Counts the FLOPs of one run. This base class counts nothing.

    No spec names it: each run gets a new one, of the first installed class by name. To hear of
    `declared_flops`, count with a torch dispatch mode that has a context manager
    `declaring(forward, backward)`.
    """

    kind = "flop_meter"

    total: float | None = None
    """The FLOPs of all steps and processes so far, or None once any could not be counted."""

    problem: str = "no installed plugin counts FLOPs. Install lmloom-flops"
    """Why there is no `total`, and the way out, without a full stop."""

    declared: float = 0.0
    """The share of the latest count that parts have declared themselves."""

    def counting(
        self,
        passes: Sequence[Batch],
        progress: Progress,
        replica: Replica,
        state: Callable[[], list[Tensor]],
        *,
        always: bool,
    ) -> contextlib.AbstractContextManager[Any]:
        """A context manager that adds one step's FLOPs. Unless `always`, it may estimate them.

        `passes` has the step's batch as the encoder will read it, split and packed. `state()` gives
        the tensors that a step may change.
        """
        return contextlib.nullcontext()

    def charging(
        self, work: Literal["optimizer", "passes"]
    ) -> contextlib.AbstractContextManager[Any]:
        """A context manager around the optimizer's update, or the passes that it asks for."""
        return contextlib.nullcontext()

    def price(self, passes: Sequence[Batch]) -> float | None:
        """The FLOPs of a usual step of such passes, or None if the steps so far cannot tell."""
        return None

    def cost(
        self,
        model: Network,
        take_step: Callable[[Batch], None],
        batches: Callable[[int], Batch] | None,
        context: int,
    ) -> dict[str, Any]:
        """What `lmloom.cost` returns. Without `batches`, it goes by rows of `context` tokens."""
        raise LmloomError(f"{self.problem}.")

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of the count. Every meter has to understand this one."""
        return {"total": None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with the count of a resumed run."""


@contextlib.contextmanager
def declared_flops(forward: float, backward: float | None = None) -> Iterator[None]:
    """A block whose arithmetic lmloom cannot see, such as a Triton kernel's, or would overrate.

    `forward` replaces the count of all that runs in the block, for the whole batch. If gradients
    pass through it, `backward` is added, which is by default twice as much.
    """
    modes: list[Any] = [] if torch.compiler.is_compiling() else _get_current_dispatch_mode_stack()
    counters = [mode for mode in modes if hasattr(mode, "declaring")]
    if not counters:
        yield
        return
    amounts = float(forward), float(2 * forward if backward is None else backward)
    if not all(0 <= amount < math.inf for amount in amounts):
        raise LmloomError(
            f"declared_flops takes numbers of 0 or more, not {forward} and {backward}"
        )
    with counters[-1].declaring(*amounts):
        yield
