"""A few rows times a matrix, which is read once, at the width at which it is held.

Inputs and sums are float32. An output is summed in the same order whatever its batch.
"""

import math

import torch
from torch import Tensor

from lmloom_kernels.language import LANES, Array, Code, Place, Value, Variable
from lmloom_kernels.launch import are_rows, launch

_HELD = (torch.float32, torch.bfloat16, torch.float16, torch.int8)
_BLOCK = 64  # rows that stay in the cache. With more, torch's own float32 products win.
_COLUMNS, _ROWS = 3, 4 if LANES == 8 else 8  # of a tile, whose sums have to fit the registers
_AHEAD = 4096  # bytes


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
) -> Tensor | None:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or weight.dtype not in _HELD:
        return None
    (outputs, width), rows = weight.shape, math.prod(x.shape[:-1])
    plain = are_rows(bias, scales) and are_rows(weight, dtype=weight.dtype)
    fits = all(vector is None or vector.shape == (outputs,) for vector in (bias, scales))
    if not (plain and fits and rows) or (rows > _BLOCK and weight.dtype == torch.float32):
        return None
    if not are_rows(flat := x.reshape(rows, width).contiguous()):
        return None
    out, share = x.new_empty(*x.shape[:-1], outputs), math.ceil(outputs / _COLUMNS)
    grid, tile = (math.ceil(rows / _BLOCK), share), math.ceil(rows / math.ceil(rows / _ROWS))
    arguments = flat, weight, bias, scales, out.view(rows, outputs), rows, outputs, width, share
    launch(_product, grid, _COLUMNS * width * min(rows, _BLOCK), *arguments, tile=tile)
    return out


def _product(
    code: Code,
    place: Place,
    x: Array,
    weight: Array,
    bias: Array | None,
    scales: Array | None,
    out: Array,
    rows: Value,
    outputs: Value,
    width: Value,
    share: Value,
    *,
    tile: int,
) -> None:
    """A tile's columns lie far apart, as several streams from memory are faster than one.

    A tile that overhangs the edge does the last row, or column, again.
    """
    columns = [(place[-1] + share * i).clamp(high=outputs - 1) for i in range(_COLUMNS)]
    weights = [weight.row(c) for c in columns]
    start = place[-2] * _BLOCK
    rows = rows.clamp(high=start + _BLOCK)
    for first in code.range(start, rows, tile):
        block = [(first + i).clamp(high=rows - 1) for i in range(tile)]
        inputs, sums = (
            [x.row(r) for r in block],
            [[Variable(code.vector(0)) for _ in columns] for _ in block],
        )
        for part in code.parts(width):
            held = [row[part] for row in weights]
            for row in weights:
                row.prefetch(part, _AHEAD)
            for row, totals in zip(inputs, sums, strict=True):
                values = row[part]
                for total, w in zip(totals, held, strict=True):
                    total.value += values * w
        for r, totals in zip(block, sums, strict=True):
            for c, total in zip(columns, totals, strict=True):
                y = total.value.sum() if scales is None else total.value.sum() * scales[c]
                out.row(r)[c] = y if bias is None else y + bias[c]
