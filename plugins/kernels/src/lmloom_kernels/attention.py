"""The kernel for attention from a few queries to a KV cache, which stands in for torch's.

Queries that share a head of keys go through it together, in a tile. A key that the mask hides from
all of them is never read, so spare capacity is free.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lmloom_kernels.compiler import (
    AHEAD,
    LANES,
    SUMS,
    Array,
    Code,
    Place,
    Value,
    Variable,
    are_rows,
    launch,
)

_WIDEST = 256  # features of a head, which are all kept at hand. For a wider latent torch is faster.
_TILE = 4  # queries


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if is_causal or attn_mask is None or not (are_rows(q, k, v) and q.ndim == k.ndim == 4):
        return None
    (batch, heads, time, width), (_, kv_heads, keys, _) = q.shape, k.shape
    shared = heads == kv_heads or (enable_gqa and heads % kv_heads == 0)
    fits = k.shape == (batch, kv_heads, keys, width) and v.shape[:-1] == k.shape[:-1]
    if not (shared and fits and max(width, v.shape[-1]) <= _WIDEST):
        return None
    mask = attn_mask.expand(*q.shape[:-1], keys)
    if not (are_rows(mask) or are_rows(mask, dtype=torch.bool)):
        return None
    group, widths = heads // kv_heads, (width, v.shape[-1])
    for_each_thread = math.ceil(batch * heads * time / torch.get_num_threads())
    tiles = math.ceil(group * time / min(_TILE, for_each_thread))
    tile, grid = math.ceil(group * time / tiles), (batch, kv_heads, tiles)
    out = q.new_empty(batch, heads, time, v.shape[-1])
    scores = q.new_empty(batch, kv_heads, tiles * tile, keys)
    factor = 1 / math.sqrt(width) if scale is None else float(scale)
    arguments = q, k, v, mask, scores, out, keys, group, time, factor
    launch(_attend, grid, 8 * tile * keys * width, *arguments, tile=tile, widths=widths)
    return out


def _attend(
    code: Code,
    place: Place,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    scores: Array,
    out: Array,
    keys: Value,
    group: Value,
    time: Value,
    scale: Value,
    *,
    tile: int,
    widths: tuple[int, int],
) -> None:
    """A tile that overhangs the last query of its head does that query again."""
    batch, head, number = place
    members = [(number * tile + i).clamp(high=group * time - 1) for i in range(tile)]
    places = [(batch, head * group + member // time, member % time) for member in members]
    rows = [scores.row(batch, head, number * tile + i) for i in range(tile)]
    parts, value_parts = ([code.part(i, n) for i in range(0, n, LANES)] for n in widths)

    for part in code.parts(keys):
        for row, own in zip(rows, places, strict=True):
            bias = mask.row(*own)[part]
            is_flag = mask.dtype == torch.bool
            row[part] = code.where(bias > 0, code.vector(0), -math.inf) if is_flag else bias

    queries = [[q.row(*own)[part] * scale for part in parts] for own in places]
    for j in code.range(0, keys):
        biases = [row[j] for row in rows]
        with code.when(_largest(biases) > -math.inf):
            for part in parts:
                k.row(batch, head, j).prefetch(part, AHEAD)
            for part in value_parts:  # They are wanted next.
                v.row(batch, head, j).prefetch(part, 0)
            key = [k.row(batch, head, j)[part] for part in parts]
            for row, query, bias in zip(rows, queries, biases, strict=True):
                first, *rest = map(Value.__mul__, key, query)
                row[j] = sum(rest, first).sum() + bias

    totals = [_exponentiate(code, row, keys) for row in rows]

    for start in range(0, len(value_parts), SUMS // tile):
        some = value_parts[start : start + SUMS // tile]
        sums = [[Variable(code.vector(0)) for _ in some] for _ in rows]
        for j in code.range(0, keys):
            weights = [row[j] for row in rows]
            with code.when(_largest(weights) > 0):
                values = [v.row(batch, head, j)[part] for part in some]
                for weight, own_sums in zip(weights, sums, strict=True):
                    for value, weighted in zip(values, own_sums, strict=True):
                        weighted.value += value * weight
        for own, own_sums, total in zip(places, sums, totals, strict=True):
            for part, weighted in zip(some, own_sums, strict=True):
                out.row(*own)[part] = weighted.value / total


def _largest(values: Sequence[Value]) -> Value:
    """The largest that is not nan, so that one query's nan hides no key from another."""
    largest = values[0].code.number(-math.inf)
    for value in values:
        largest = largest.clamp(low=value)
    return largest


def _exponentiate(code: Code, scores: Array, keys: Value) -> Value:
    """Turn scores into a softmax's numerators, and return its denominator, or 1 with no key."""
    best = Variable(code.vector(torch.finfo(torch.float32).min))
    for part in code.parts(keys):
        best.value = best.value.clamp(low=part.filled(scores[part], -math.inf))
    top, total = best.value.max(), Variable(code.vector(0))
    for part in code.parts(keys):
        scores[part] = weights = (scores[part] - top).exp()
        total.value += part.filled(weights, 0)
    return total.value.sum().clamp(low=1)
