"""The processes that train one model together, as torchrun starts them. Most often there is one."""

import atexit
import contextlib
import datetime
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self, TypeVar

import attrs
import torch
import torch.distributed as dist
from torch import Tensor

from lmloom._errors import LmloomError

T = TypeVar("T")

# One process may tokenise or validate for hours. One that dies is noticed at once all the same.
_TIMEOUT = datetime.timedelta(days=7)


@attrs.frozen
class Team:
    """All members must make the same calls in the same order, or they wait for each other."""

    rank: int = 0
    size: int = 1

    @classmethod
    def launched(cls) -> Self:
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @property
    def leads(self) -> bool:
        """The leader writes the files, and does the talking."""
        return self.rank == 0

    @contextlib.contextmanager
    def joined(self, device: torch.device) -> Iterator[torch.device]:
        """Yields this member's own device of that type."""
        if self.size == 1:
            yield device
            return
        if device.type == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        try:
            yield device
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error):
                raise
            raise LmloomError("another process of this run has stopped. Use --resume.") from error

    def rows(self, count: int, group: int = 1) -> slice:
        """This member's share of some rows, in whole groups. It may be empty."""
        start, stop = (-(-n * (count // group) // self.size) for n in (self.rank, self.rank + 1))
        return slice(start * group, stop * group)

    def gathered(self, value: T) -> list[T]:
        """Every member's, the leader's first."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, _hosts(dist.group.WORLD))
        return values

    def summed(self, value: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(value, group=_hosts(dist.group.WORLD) if value.is_cpu else None)
        return value

    def count(self, own: int) -> int:
        return own if self.size == 1 else int(self.summed(torch.tensor(int(own))))

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Take on the leader's values."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.detach(), 0)


@functools.cache
def _hosts(world: object) -> Any:
    """Counts and flags go by gloo, so that no GPU has to wait for them."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


ALONE = Team()
