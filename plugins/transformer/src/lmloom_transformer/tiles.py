"""Which keys each query sees, for some of the queries at a time.

A mask for all the queries would grow with the square of the length. In tiles it does not, and
keys that lie beyond a tile's reach are never read.
"""

from collections.abc import Iterator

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


def in_first_text(layout: lmloom.Layout, places: Tensor) -> Tensor:
    """Which of these `places` in a row belong to a prefix, [batch, places]."""
    assert layout.prefix is not None
    if layout.prefix.ndim == 1:
        return places < layout.prefix[:, None]
    assert layout.positions is not None
    return layout.positions < layout.prefix


def tiles(
    layout: lmloom.Layout, positions: Tensor, past: int, direction: str, window: int | None
) -> Iterator[Tile]:
    """For new tokens at `positions`, [batch or 1, time], which follow `past` others."""
    time, prefix = positions.shape[1], layout.prefix if direction == "prefix" else None
    places = torch.arange(-past, time, device=positions.device)
    key_positions = torch.cat([positions[:, :1] + places[:past], positions], 1)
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
        if (documents := layout.documents) is not None:
            visible = visible & (
                documents[:, None, queries, None] == documents[:, None, None, keys]
            )
        yield Tile(
            queries,
            keys,
            visible,
            positions[:, None, queries, None],
            key_positions[:, None, None, keys],
        )


def over_capacity(layout: lmloom.Layout, capacity: int, window: int | None) -> Tile:
    """For new tokens that each follow their own number of others. Layers share it."""
    assert layout.positions is not None
    if (name := f"tile in a window of {window}") not in layout.memo:
        query = layout.positions[:, None, :, None]
        key = torch.arange(capacity, device=query.device)[None, None, None]
        visible = key <= query if window is None else (key <= query) & (key > query - window)
        layout.memo[name] = Tile(slice(None), slice(None), visible, query, key)
    tile: Tile = layout.memo[name]
    return tile
