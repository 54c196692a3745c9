"""Which keys each query sees, for some of the queries at a time.

A mask for all the queries would grow with the square of the length. In tiles it does not, and keys
that lie beyond a tile's reach are never read.
"""

import functools
from collections.abc import Callable, Iterator

import attrs
import torch
from torch import Tensor

import lmloom

_QUERIES = 1024  # in one tile


@attrs.define  # torch.compile cannot follow the making of a frozen one.
class Tile:
    """Queries are numbered from the first new token, and keys from the first of the cache."""

    queries: slice
    keys: slice
    visible: Tensor  # It broadcasts to [batch, heads, queries, keys], as the next two do.
    query_positions: Tensor
    key_positions: Tensor
    same_text: Tensor | None = None  # in a row of several documents

    def in_order(self, function: Callable[[Tensor], Tensor], scores: Tensor) -> Tensor:
        """Apply a function to the scores, for which their keys stand as they do in the text."""
        if self.same_text is None:
            return function(scores)
        return _starting_at(self.same_text.int().argmax(-1, keepdim=True), function, scores)


def _starting_at(first: Tensor, function: Callable[[Tensor], Tensor], scores: Tensor) -> Tensor:
    """Apply a function to the scores, turned round so that each query's key `first` leads."""
    keys = torch.arange(size := scores.shape[-1], device=scores.device)
    there, back = [((keys + by) % size).expand_as(scores) for by in (first, -first)]
    return function(scores.gather(-1, there)).gather(-1, back)


def in_first_text(layout: lmloom.Layout, places: Tensor) -> Tensor:
    """Which of these `places` in a row belong to a prefix, [batch, places]."""
    assert layout.prefix is not None
    if layout.prefix.ndim == 1:
        return places < layout.prefix[:, None]
    assert layout.positions is not None
    return layout.positions < layout.prefix


def counted_back(positions: Tensor, past: int) -> Tensor:
    """The positions of `past` earlier tokens, and then the new ones' `positions`."""
    earlier = positions[:, :1] + torch.arange(-past, 0, device=positions.device)
    return torch.cat([earlier, positions], 1)


def tiles(
    layout: lmloom.Layout, positions: Tensor, past: int, direction: str, window: int | None
) -> Iterator[Tile]:
    """For new tokens at `positions`, [batch or 1, time], which follow `past` others."""
    time, prefix = positions.shape[1], layout.prefix if direction == "prefix" else None
    places = torch.arange(-past, time, device=positions.device)
    key_positions, filled = counted_back(positions, past), None
    if past and layout.capacity:  # A short row of a fixed cache has empty places before its first.
        key_positions, filled = key_positions.clamp(min=0), key_positions >= 0
    prompt = None if prefix is None else in_first_text(layout, places)
    behind = past + time if window is None else window - 1
    ahead = behind if direction == "bidirectional" or prefix is not None else 0
    size = min(max(behind, 128), _QUERIES)
    for start in range(0, time, size):
        stop = min(start + size, time)
        queries = slice(start, stop)
        keys = slice(max(past + start - behind, 0), past + min(stop + ahead, time))
        query, key = places[past:][queries, None], places[keys]
        visible = (query - key).abs() <= behind
        if direction != "bidirectional":
            in_prefix = False if prompt is None else prompt[:, None, None, keys]
            visible = visible & ((key <= query) | in_prefix)
        elif layout.real is not None:
            visible = visible & layout.real[:, None, None, keys]
        if filled is not None:
            visible = visible & filled[:, None, None, keys]
        same_text = None
        if (documents := layout.documents) is not None:
            same_text = documents[:, None, queries, None] == documents[:, None, None, keys]
            visible = visible & same_text
        yield Tile(
            queries,
            keys,
            visible,
            positions[:, None, queries, None],
            key_positions[:, None, None, keys],
            same_text,
        )


def over_capacity(layout: lmloom.Layout, capacity: int) -> Tile:
    """For new tokens that each follow their own number of others. Layers share it."""
    assert layout.positions is not None
    if (name := "tile over the capacity") not in layout.memo:
        query = layout.positions[:, None, :, None]
        key = torch.arange(capacity, device=query.device)[None, None, None]
        layout.memo[name] = Tile(slice(None), slice(None), key <= query, query, key)
    tile: Tile = layout.memo[name]
    return tile


class RingTile(Tile):
    """For one token that follows `seen` others, [batch, 1], and is written to `slot` of a ring."""

    def __init__(self, positions: Tensor, seen: Tensor, size: int) -> None:
        self.queries = self.keys = slice(None)
        self.slot, self._slots = seen % size, torch.arange(size, device=seen.device)
        self.visible = self._slots <= seen[:, None, :, None]
        self.query_positions = positions[:, None, :, None]

    @functools.cached_property
    def key_positions(self) -> Tensor:  # type: ignore[override]
        """Worked out only if they are read, which spares a plain step four operations."""
        age = (self.slot[:, None, :, None] - self._slots) % len(self._slots)
        return (self.query_positions - age).clamp(min=0)

    def in_order(self, function: Callable[[Tensor], Tensor], scores: Tensor) -> Tensor:
        return _starting_at(self.slot[:, None, :, None] + 1, function, scores)


def over_ring(layout: lmloom.Layout, seen: Tensor, size: int) -> RingTile:
    """Layers with rings of one size share it."""
    assert layout.positions is not None
    if (name := f"tile over a ring of {size}") not in layout.memo:
        layout.memo[name] = RingTile(layout.positions, seen, size)
    tile: RingTile = layout.memo[name]
    return tile
