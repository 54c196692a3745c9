"""The cache of one layer of attention: a few tensors, each [batch, heads, slots, width].

Token n of a row is in slot n. With a window it is in slot n % window, a ring, and the cache ends
with the number of tokens that each row has seen, [batch, 1]. That holds for a growing cache and for
one of a fixed capacity alike, so the engine can turn one into the other by padding it with zeros.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

import lmloom
from lmloom_transformer.masks import Tile, counted_back, over_capacity, over_ring

Cache = tuple[Tensor, ...]

_SPARE = 64  # slots


class Slots(Cache):
    """A cache with no window, of a fixed capacity or of a packed row. Its slots stand alone."""

    @classmethod
    def _make(cls, tensors: Iterable[Tensor]) -> Self:  # The core rebuilds states by this name.
        return cls(tensors)


class Reach(NamedTuple):
    """What is cached of the tokens that the new ones may see, themselves included.

    Without a `tile` they are in order, and the new ones are last.
    """

    tensors: tuple[Tensor, ...]
    tile: Tile | None = None

    def positions(self, new: Tensor) -> Tensor:
        """Those of its tokens, [batch or 1, tokens], given those of the `new` ones."""
        if self.tile is not None:
            return self.tile.key_positions[:, 0, 0]
        return counted_back(new, self.tensors[0].shape[2] - new.shape[1])


def tokens_seen(cache: Cache | None, window: int | None) -> Tensor | int:
    if not cache:
        return 0
    return cache[-1] if window else cache[0].shape[2]


def extended(
    cache: Cache | None, new: tuple[Tensor, ...], layout: lmloom.Layout, window: int | None
) -> tuple[Reach, Cache]:
    """Add `new` tokens to a cache. With `layout.capacity`, that changes it in place."""
    if window:
        return _extended_ring(cache, new, layout, window)
    if not cache:
        is_packed = layout.documents is not None and not torch.is_grad_enabled()
        return Reach(new), Slots(new) if is_packed else new
    pairs = zip(cache, new, strict=True)
    if not (capacity := layout.capacity):
        cache = tuple([_appended(old, added) for old, added in pairs])
        return Reach(cache), cache
    assert layout.positions is not None
    cache = Slots([_written(old, added, layout.positions, capacity) for old, added in pairs])
    return Reach(cache, over_capacity(layout, capacity)), cache


def _extended_ring(
    cache: Cache | None, new: tuple[Tensor, ...], layout: lmloom.Layout, window: int
) -> tuple[Reach, Cache]:
    (batch, _, time, _), device = new[0].shape, new[0].device
    if cache:
        ring, seen, capacity = cache[:-1], cache[-1], layout.capacity
    else:
        ring, capacity = tuple([added[:, :, :0] for added in new]), None
        seen = torch.zeros(batch, 1, dtype=torch.long, device=device)
    if not capacity and ring[0].shape[2] + time <= window:  # It has yet to come round.
        reach, ring = extended(ring if cache else None, new, layout, None)
        return reach, (*ring, seen + time)

    size, pairs = min(window, capacity or window), [*zip(ring, new, strict=True)]
    if time == 1:  # It overwrites only the token that has just left the window.
        tile = over_ring(layout, seen, size)
        ring = tuple([_written(old, added, tile.slot, size, not capacity) for old, added in pairs])
        return Reach(ring, tile), (*ring, seen.add_(1) if capacity else seen + 1)

    # Later tokens overwrite some that earlier ones still see, so the ring is read first.
    if cache:
        new = tuple([torch.cat([_unrolled(old, seen), added], 2) for old, added in pairs])
    slots = (seen + torch.arange(max(time - size, 0), time, device=device)) % size
    last = [(old, added[:, :, -size:]) for old, added in pairs]
    ring = tuple([_written(old, added, slots, size, not capacity) for old, added in last])
    return Reach(new), (*ring, seen + time)


def _unrolled(ring: Tensor, seen: Tensor) -> Tensor:
    """A ring's tokens in order. Any empty slots come first."""
    slots = (seen + torch.arange(ring.shape[2], device=ring.device)) % ring.shape[2]
    return ring.gather(2, slots[:, None, :, None].expand(ring.shape))


def _written(old: Tensor, new: Tensor, slots: Tensor, size: int, copy: bool = False) -> Tensor:
    """`old` at that size, with each row's `new` in its own `slots`. It may change in place."""
    if old.shape[2] != size:
        old = F.pad(old, (0, 0, 0, size - old.shape[2]))
    elif copy:
        old = old.clone()
    return old.scatter_(2, slots[:, None, :, None].expand(new.shape), new)


def _appended(old: Tensor, new: Tensor) -> Tensor:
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
