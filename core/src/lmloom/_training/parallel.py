"""How the processes of a run share its model. Unless it is sharded, each has a copy."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lmloom._interfaces.batch import Batch
from lmloom._model.network import Network
from lmloom._runtime.distributed import SINGLE_PROCESS, World

M = TypeVar("M", bound=Network)


class Parallel(Generic[M]):
    """The loss of a prepared batch, or of none, whose gradient is averaged over the processes."""

    sharded = False

    def __init__(self, model: M, world: World = SINGLE_PROCESS) -> None:
        self.model, self.world, self._ddp = model, world, None
        if world.size > 1:
            self._ddp = DistributedDataParallel(_Anchored(model), find_unused_parameters=True)

    def __call__(self, batch: Batch | None) -> Any:
        return self._ddp(batch) if self._ddp else self.model(batch, prepared=True)

    def passes(self, batches: Sequence[Batch]) -> Iterator[tuple[Batch | None, bool]]:
        """What to run in one update, and whether it counts. The last exchanges the gradients."""
        with self._ddp.no_sync() if self._ddp else contextlib.nullcontext():
            yield from ((batch, True) for batch in batches[:-1])
        yield batches[-1] if batches else None, True

    def for_optimizer(self, parameter: Tensor) -> Tensor:
        return parameter

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    @contextlib.contextmanager
    def usable(self) -> Iterator[None]:
        """In the block, each process may use the model as it likes, without gradients."""
        yield

    def watched(self) -> contextlib.AbstractContextManager[Any]:
        """For callbacks, which the main process runs alone."""
        return contextlib.nullcontext()

    def agree(self) -> None:
        """Take on the main process's weights."""
        self.world.broadcast(self.model.state_dict().values())

    def close(self) -> None:
        pass


class _Anchored(nn.Module):
    """DDP waits for a gradient from every process in every step. The `anchor` gives one even where
    there are no rows, or none that reach a weight."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        device = next(model.parameters()).device
        self.model, self.anchor = model, nn.Parameter(torch.zeros((), device=device))

    def forward(self, batch: object) -> tuple[Tensor, int]:
        total, terms = self.model(batch, prepared=True) if batch else (0, 0)
        return total + 0 * self.anchor, terms
