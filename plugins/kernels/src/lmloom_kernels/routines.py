"""The native kernels: arithmetic, copies and norms of rows, and matrix products.

Each function takes the arguments of the torch function that it stands in for, and returns None if
they are not of the usual kind.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lmloom_kernels.compiler import (
    AHEAD,
    SUMS,
    Array,
    Code,
    Place,
    Value,
    Variable,
    are_rows,
    launch,
)

Formula = Callable[..., Value]

_NARROW = (torch.bfloat16, torch.float16, torch.int8)


def _sigmoid(x: Value) -> Value:
    return 1 / ((x * -1).exp() + 1)


def _gelu_tanh(x: Value) -> Value:
    return x * _sigmoid((x * x * 0.044715 + 1) * x * (2 * math.sqrt(2 / math.pi)))


def _same(x: Value) -> Value:
    return x


FORMULAS: dict[str, Formula] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x: x * -1,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp": lambda x: (root := (x * 0.5).exp()) * root,  # So it reaches infinity.
    "addcmul": lambda x, y, z: x + y * z,
    "relu": lambda x: x.clamp(low=0),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "tanh": lambda x: 2 * _sigmoid(2 * x) - 1,
}


def elementwise(
    formula: Formula, *operands: Tensor | float, out: Tensor | None = None
) -> Tensor | None:
    if not (operands and isinstance(first := operands[0], Tensor) and are_rows(first)):
        return None
    width, numbers = first.shape[-1], (int, float)
    rows = [first.new_full([width], x) if isinstance(x, numbers) else x for x in operands]
    if not are_rows(*rows, out):
        return None
    shape = _widest(rows) if out is None else out.shape
    if not all(_spreads(x.shape, shape) for x in rows):
        return None
    out, width = first.new_empty(shape) if out is None else out, shape[-1]
    single = tuple(x.shape[-1] < width for x in rows)
    launch(_map, shape[:-1], 4 * width, width, out, *rows, formula=formula, single=single)
    return out


def _widest(tensors: Sequence[Tensor]) -> list[int]:
    """The shape that they broadcast to, if they do."""
    axes = itertools.zip_longest(*(x.shape[::-1] for x in tensors), fillvalue=1)
    return [*map(max, axes)][::-1]


def _spreads(shape: Sequence[int], over: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], over[::-1], strict=False)
    return len(shape) <= len(over) and all(own in (1, size) for own, size in pairs)


def _map(
    code: Code, place: Place, width: Value, *arrays: Array, formula: Formula, single: Sequence[bool]
) -> None:
    """An operand that is `single` has one value for its whole row."""
    out, *operands = (array.row(*place) for array in arrays)
    for part in code.parts(width):
        pairs = zip(operands, single, strict=True)
        out[part] = formula(*(x[0] * code.vector(1) if is_one else x[part] for x, is_one in pairs))


def gelu(x: Tensor, approximate: str = "none") -> Tensor | None:
    return elementwise(_gelu_tanh, x) if approximate == "tanh" else None


clone = functools.partial(elementwise, _same)


def copy_(out: Tensor, x: Tensor) -> Tensor | None:
    return clone(x, out=out)


def float_(x: Tensor) -> Tensor | None:
    """Of a narrow matrix, which a part may read as `weight` at each step."""
    if x.dtype not in _NARROW or not are_rows(x, dtype=x.dtype):
        return None
    out, width = x.new_empty(x.shape, dtype=torch.float32), x.shape[-1]
    launch(_map, x.shape[:-1], 4 * width, width, out, x, formula=_same, single=(False,))
    return out


def roll(x: Tensor, shifts: int, dims: int | None = None) -> Tensor | None:
    if not (are_rows(x) and dims == -1 and isinstance(shifts, int) and 0 < shifts < x.shape[-1]):
        return None
    out = x.new_empty(x.shape)
    copy_(out[..., :shifts], x[..., -shifts:])
    copy_(out[..., shifts:], x[..., :-shifts])
    return out


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    if not (tensors and are_rows(*tensors) and -tensors[0].ndim <= dim < tensors[0].ndim):
        return None
    first, dim = tensors[0], dim % tensors[0].ndim
    if len({(x.ndim, x.shape[:dim], x.shape[dim + 1 :]) for x in tensors}) > 1:
        return None
    sizes = [x.shape[dim] for x in tensors]
    out = first.new_empty(*first.shape[:dim], sum(sizes), *first.shape[dim + 1 :])
    for place, x in zip(out.split(sizes, dim), tensors, strict=True):
        copy_(place, x)
    return out


def scatter_(out: Tensor, dim: int, index: Tensor, x: Tensor) -> Tensor | None:
    """Of whole rows, as into a KV cache."""
    if not (are_rows(out, x) and (dim, out.ndim, x.ndim) == (2, 4, 4) and index.shape == x.shape):
        return None
    fits = x.shape == (*out.shape[:2], x.shape[2], out.shape[3])
    if not fits or index.stride(-1) or not are_rows(index[..., :1], dtype=torch.int64):
        return None
    launch(_scatter, x.shape[:-1], 4 * x.shape[-1], out, index, x, *out.shape[2:])
    return out


def _scatter(
    code: Code, place: Place, out: Array, index: Array, x: Array, size: Value, width: Value
) -> None:
    target = index.row(*place)[0]
    with code.when(target > -1), code.when(target < size):
        for part in code.parts(width):
            out.row(*place[:2], target)[part] = x.row(*place)[part]


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    centred: bool = True,
) -> Tensor | None:
    shapes = (shape, *(vector.shape for vector in (weight, bias) if vector is not None))
    if not are_rows(x, weight, bias) or any(tuple(found) != x.shape[-1:] for found in shapes):
        return None
    out, width = x.new_empty(x.shape), x.shape[-1]
    launch(_norm, x.shape[:-1], 8 * width, x, out, weight, bias, width, float(eps), centred=centred)
    return out


def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    return None if eps is None else layer_norm(x, shape, weight, None, eps, centred=False)


def _norm(
    code: Code,
    place: Place,
    x: Array,
    out: Array,
    weight: Array | None,
    bias: Array | None,
    width: Value,
    eps: Value,
    *,
    centred: bool,
) -> None:
    def mean(formula: Formula) -> Value:
        total = Variable(code.vector(0))
        for part in code.parts(width):
            total.value += part.filled(formula(x[part]), 0)
        return total.value.sum() / width

    x, out = x.row(*place), out.row(*place)
    centre = mean(_same) if centred else 0
    scale = 1 / (mean(lambda v: (v - centre) * (v - centre)) + eps).sqrt()
    for part in code.parts(width):
        y = (x[part] - centre) * scale
        y = y if weight is None else y * weight[part]
        out[part] = y if bias is None else y + bias[part]


# One row times a small matrix of its own, such as a recurrent memory. A sum is a row of ones.

_SMALL = 2**16  # entries


def matmul(x: Tensor, matrices: Tensor) -> Tensor | None:
    if not (are_rows(x, matrices) and matrices.ndim > 1):
        return None
    *batch, size, width = matrices.shape
    if x.shape != (*batch, 1, size) or size * width > _SMALL:
        return None
    out = x.new_empty(*batch, 1, width)
    launch(_weighted_sum, out.shape[:-1], size * width, x, matrices, out, size, width)
    return out


def _weighted_sum(
    code: Code, place: Place, x: Array, matrices: Array, out: Array, size: Value, width: Value
) -> None:
    x, out = x.row(*place), out.row(*place)
    for part in code.parts(width):
        total = Variable(code.vector(0))
        for j in code.range(0, size):
            total.value += matrices.row(*place[:2], j)[part] * x[j]
        out[part] = total.value


def sum_(x: Tensor, dim: int, keepdim: bool = False) -> Tensor | None:
    """Over either of the last two axes."""
    axes = {x.ndim - back: -back for back in (1, 2)[: x.ndim]}
    if not (are_rows(x) and isinstance(dim, int) and (dim := axes.get(dim, dim)) in axes.values()):
        return None
    if dim == -1:  # With a narrow matrix, `linear` takes any number of rows.
        out = linear(x, x.new_full([1, x.shape[-1]], 1, dtype=torch.int8))
    else:
        out = matmul(x.new_full([*x.shape[:-2], 1, x.shape[-2]], 1), x)
    return out if keepdim or out is None else out.squeeze(dim)


# A few rows times a matrix, which is read once, at the width at which it is held.
# Inputs and sums are float32. An output is summed in the same order whatever its batch.

_HELD = (torch.float32, *_NARROW)
_BLOCK = 16  # rows that stay in the first cache
_MOST_ROWS = 64  # With more, torch's own float32 products win.
COLUMNS, _ROWS = 3, SUMS // 3  # of a tile


def is_product(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None) -> bool:
    """Whether their shapes fit, and the weights are of a kind that `product` reads."""
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or weight.dtype not in _HELD:
        return False
    fits = all(vector is None or vector.shape == weight.shape[:1] for vector in (bias, scales))
    return fits and are_rows(bias, scales) and are_rows(weight, dtype=weight.dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
) -> Tensor | None:
    if not is_product(x, weight, bias, scales):
        return None
    (outputs, width), rows = weight.shape, math.prod(x.shape[:-1])
    if not rows or (rows > _MOST_ROWS and weight.dtype == torch.float32):
        return None
    if not are_rows(flat := x.reshape(rows, width).contiguous()):
        return None
    out, share = x.new_empty(*x.shape[:-1], outputs), math.ceil(outputs / COLUMNS)
    tile = _ROWS if rows > _BLOCK else math.ceil(rows / math.ceil(rows / _ROWS))
    grid = math.ceil(rows / _BLOCK), share
    arguments = flat, weight, bias, scales, out.view(rows, outputs), rows, outputs, width, share
    launch(product, grid, COLUMNS * width * min(rows, _BLOCK), *arguments, tile=tile)
    return out


def product(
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
    columns = [(place[-1] + share * i).clamp(high=outputs - 1) for i in range(COLUMNS)]
    weights = [weight.row(c) for c in columns]
    start = place[-2] * _BLOCK
    rows = rows.clamp(high=start + _BLOCK)
    for first in code.range(start, rows, tile):
        block = [(first + i).clamp(high=rows - 1) for i in range(tile)]
        inputs = [x.row(r) for r in block]
        sums = [[Variable(code.vector(0)) for _ in columns] for _ in block]
        for part in code.parts(width):
            held = [row[part] for row in weights]
            for row in weights:
                row.prefetch(part, AHEAD)
            for row, totals in zip(inputs, sums, strict=True):
                values = row[part]
                for total, w in zip(totals, held, strict=True):
                    total.value += values * w
        for r, totals in zip(block, sums, strict=True):
            for c, total in zip(columns, totals, strict=True):
                y = total.value.sum() if scales is None else total.value.sum() * scales[c]
                out.row(r)[c] = y if bias is None else y + bias[c]
