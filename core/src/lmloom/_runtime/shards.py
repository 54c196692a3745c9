"""Tensors of which each process may hold a shard. A plain one is its own shard, and its whole.

torch's DTensor takes a second to import, so it is known here by its methods.
"""

from typing import Any

from torch import Tensor


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's part, to read or to change in place."""
    own: Tensor = tensor.detach().to_local() if is_distributed(tensor) else tensor.detach()
    return own


def whole(tensor: Any) -> Tensor:
    """Every process has to ask for it, in the same order."""
    full: Tensor = tensor.detach().full_tensor() if is_distributed(tensor) else tensor.detach()
    return full


def own_rows(rows: int, rank: int, size: int) -> slice:
    """As `torch.chunk` shares them out, so that the last processes may get none."""
    each = -(-rows // size)
    return slice(min(rank * each, rows), min((rank + 1) * each, rows))


def spread_like(weight: Any, full: Tensor) -> Tensor:
    """A tensor that every process has, sharded like the `weight` if it has as many rows."""
    if not is_distributed(weight):
        return full
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = weight.placements if full.shape[:1] == weight.shape[:1] else [Replicate()]
    return distribute_tensor(full, weight.device_mesh, placements, src_data_rank=None)
