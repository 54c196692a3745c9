"""The processes that train one model together, as torchrun starts them. Most often there is one."""

import atexit
import contextlib
import datetime
import functools
import importlib
import math
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any, Self, TypeVar

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._runtime.devices import current

T = TypeVar("T")

# One process may tokenise or validate for hours. One that dies is noticed at once all the same.
_TIMEOUT = datetime.timedelta(days=7)


@attrs.frozen
class World:
    """The processes of a run: this one's `rank`, from 0, and how many there are.

    All of them must make the same calls in the same order, or they wait for each other.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        """The processes that torchrun, or a launcher that sets its variables, has started."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the files and prints the messages."""
        return self.rank == 0

    @contextlib.contextmanager
    def initialized(self, device: torch.device) -> Iterator[torch.device]:
        """Connect the processes, and yield this one's own device of that type."""
        if self.size == 1:
            with current(device):
                yield device
            return
        if not dist.is_initialized():
            # Imported later, it would keep the group for ever, as a default argument.
            importlib.import_module("torch.distributed.nn")
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
            atexit.register(_destroy_groups)
        try:
            if device.type == "cuda":  # NCCL takes the current GPU at its first use.
                device = torch.device("cuda", self._own_gpu())
                torch.cuda.set_device(device)
            yield device
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error):
                raise
            raise LmloomError("another process of this run has stopped. Use --resume.") from error

    def _own_gpu(self) -> int:
        """The GPU's number among those that this process sees, which may be that one alone."""
        count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        if "LOCAL_RANK" in os.environ:
            local_rank = int(os.environ["LOCAL_RANK"])
        else:  # Slurm's and MPI's variables count their tasks, and a task may start several.
            seats = self.all_gather((socket.gethostname(), visible))
            local_rank = seats[: self.rank].count(seats[self.rank])
        if count == 1 and visible:
            return 0
        if local_rank >= count:
            raise LmloomError(
                f"this host has more processes than GPUs, of which it has {count}. "
                "Start one process for each GPU."
            )
        return local_rank

    def shard(self, count: int, group: int = 1) -> slice:
        """This process's share of some rows, in whole groups. It may be empty."""
        groups = count // group
        start, stop = (math.ceil(n * groups / self.size) for n in (self.rank, self.rank + 1))
        return slice(start * group, stop * group)

    def all_gather(self, value: T) -> list[T]:
        """Every process's value, in the order of their ranks. It has to be picklable."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, _hosts(dist.group.WORLD))
        return values

    def all_reduce(self, value: Tensor) -> Tensor:
        """Sum a tensor over the processes, in place, and return it."""
        if self.size > 1:
            dist.all_reduce(value, group=_hosts(dist.group.WORLD) if value.is_cpu else None)
        return value

    def total(self, own: int) -> int:
        """The sum of a number over the processes."""
        return own if self.size == 1 else int(self.all_reduce(torch.tensor(int(own))))

    def any(self, flag: bool) -> bool:
        """Whether a flag is set in any process."""
        return self.total(flag) > 0

    def barrier(self) -> None:
        """Wait until every process has come here."""
        self.total(0)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Take on the main process's values."""
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)


@functools.cache
def _hosts(world: object) -> Any:
    """A gloo group for counts and flags, so that no GPU has to wait for them."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


def _destroy_groups() -> None:
    """End the groups at exit, as a thread of theirs that outlives Python may abort it."""
    _hosts.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


SINGLE_PROCESS = World()
