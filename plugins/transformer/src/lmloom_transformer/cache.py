"""The keys and values of the tokens so far."""

import torch
import torch.nn.functional as F
from torch import Tensor

Cache = tuple[Tensor, Tensor]  # keys and values, each [batch, heads, time, head width]

_SPARE = 64  # positions


def appended(old: Tensor, new: Tensor) -> Tensor:
    """As `torch.cat` along time, but into spare capacity, so that a token does not copy the cache.

    The cache is preallocated. If two continuations share it, the first writes in place and the
    second gets a copy.
    """
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return torch.cat([old, new], dim=2)
    batch, heads, past, width = old.shape
    unclaimed, time = getattr(old, "buffer", []), past + new.shape[2]
    if not unclaimed or (buffer := unclaimed.pop()).shape[2] < time:
        buffer = new.new_empty(batch, heads, time + _SPARE, width)
        buffer[:, :, :past] = old
    buffer[:, :, past:time] = new
    joined: Tensor = buffer[:, :, :time]
    vars(joined)["buffer"] = [buffer]
    return joined


def written(old: Tensor, new: Tensor, places: Tensor, capacity: int) -> Tensor:
    """`old` at that capacity, and changed in place: each row has its `new` at its own `places`."""
    if old.shape[2] != capacity:
        old = F.pad(old, (0, 0, 0, capacity - old.shape[2]))
    return old.scatter_(2, places[:, None, :, None].expand(new.shape), new)
