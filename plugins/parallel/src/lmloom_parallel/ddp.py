"""Data parallelism with a copy of the model in each process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import lmloom


@attrs.frozen
class DDP(lmloom.Parallel):
    """Each process holds the whole model, and DistributedDataParallel averages the gradients."""

    def build(self, launch: lmloom.Launch) -> lmloom.Replica:
        return Copy(launch.new_model().to(launch.device), launch.world)


class Copy(lmloom.Replica):
    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._ddp = DistributedDataParallel(_Anchored(self.model), find_unused_parameters=True)
        try:
            yield
        finally:
            del self._ddp  # It holds the process group, whose threads must end before Python does.

    def backward(self, batches: Sequence[lmloom.Batch], loss_of: Callable[..., Tensor]) -> None:
        """Only the last pass exchanges the gradients."""
        with self._ddp.no_sync():
            for batch in batches[:-1]:
                self._ddp(loss_of, batch).backward()
        self._ddp(loss_of, batches[-1] if batches else None).backward()


class _Anchored(nn.Module):
    """DDP waits for a gradient from every process in every step. The `anchor` gives one even where
    there are no rows, or none that reach a weight."""

    def __init__(self, model: lmloom.Network) -> None:
        super().__init__()
        self.model, self.anchor = model, nn.Parameter(torch.zeros((), device=model.device))

    def forward(self, loss_of: Callable[..., Tensor], batch: lmloom.Batch | None) -> Tensor:
        return (loss_of(batch) if batch else 0) + 0 * self.anchor
