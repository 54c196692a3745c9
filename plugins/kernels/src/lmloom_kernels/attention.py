"""Attention from one query. A key that the mask hides is never read, so spare capacity is free."""

import math

import torch
from torch import Tensor

from lmloom_kernels.language import LANES, Array, Code, Place, Value, Variable
from lmloom_kernels.launch import are_rows, launch

_WIDEST = 256  # features of a head, which are all kept at hand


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
    (batch, heads, _, width), (_, kv_heads, keys, _) = q.shape, k.shape
    shared = heads == kv_heads or (enable_gqa and heads % kv_heads == 0)
    if not (shared and width <= _WIDEST and k.shape == v.shape == (batch, kv_heads, keys, width)):
        return None
    mask = attn_mask.expand(*q.shape[:-1], keys)
    if not (are_rows(mask) or are_rows(mask, dtype=torch.bool)):
        return None
    out, scores = q.new_empty(q.shape), q.new_empty(mask.shape)
    factor = 1 / math.sqrt(width) if scale is None else float(scale)
    arguments = q, k, v, mask, scores, out, keys, heads // kv_heads, factor
    launch(_attend, q.shape[:-1], 8 * keys * width, *arguments, width=width)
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
    scale: Value,
    *,
    width: int,
) -> None:
    q, mask, scores, out = (array.row(*place) for array in (q, mask, scores, out))
    head, parts = (
        (place[0], place[1] // group),
        [code.part(i, width) for i in range(0, width, LANES)],
    )

    query, best = [q[part] * scale for part in parts], Variable(code.number(-3e38))
    for j in code.range(0, keys):
        bias = mask[j]
        if mask.dtype == torch.bool:
            bias = code.where(bias > 0, code.number(0.0), -math.inf)
        scores[j] = bias
        with code.when(bias > -math.inf):
            first, *rest = (k.row(*head, j)[p] * own for p, own in zip(parts, query, strict=True))
            scores[j] = score = sum(rest, first).sum() + bias
            best.value = best.value.clamp(low=score)

    total = Variable(code.vector(0))
    for part in code.parts(keys):
        scores[part] = weights = (scores[part] - best.value).exp()
        total.value += part.filled(weights, 0)

    sums = [Variable(code.vector(0)) for _ in parts]
    for j in code.range(0, keys):
        with code.when((weight := scores[j]) > 0):
            for part, weighted in zip(parts, sums, strict=True):
                weighted.value += v.row(*head, j)[part] * weight
    for part, weighted in zip(parts, sums, strict=True):
        out[part] = weighted.value / total.value.sum().clamp(low=1)  # It is less only with no key.
