"""The arithmetic that training takes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.callback import Progress
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._model.network import Network


class FlopMeter(Part):
    """Counts the FLOPs of one run. As it stands, it counts nothing.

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
        batch: Batch,
        progress: Progress,
        replica: Replica,
        state: Callable[[], list[Tensor]],
        *,
        always: bool,
    ) -> contextlib.AbstractContextManager[Any]:
        """A block round one step, whose FLOPs it adds. Unless `always`, it may estimate them.

        `state()` gives the tensors that a step may change.
        """
        return contextlib.nullcontext()

    def charging(
        self, work: Literal["optimizer", "passes"]
    ) -> contextlib.AbstractContextManager[Any]:
        """A block round the optimizer's update, or round the passes that it asks for."""
        return contextlib.nullcontext()

    def price(self, batch: Batch) -> float | None:
        """The FLOPs of a usual step on a batch, or None if the steps so far cannot tell."""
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
