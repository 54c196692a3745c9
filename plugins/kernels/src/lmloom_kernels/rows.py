"""What is done to each row alone: arithmetic, activations, norms and copies.

Each function takes the arguments of the torch function that it stands in for, and returns None if
they are not of the usual kind.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lmloom_kernels.language import Array, Code, Place, Value, Variable
from lmloom_kernels.launch import are_rows, launch

Formula = Callable[..., Value]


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
    if not are_rows(*rows, out) or any(x.shape[-1] != width for x in rows):
        return None
    shape = first.shape if out is None else out.shape
    if not all(_spreads(x.shape, shape) for x in rows):
        return None
    out = first.new_empty(shape) if out is None else out
    launch(_map, shape[:-1], 4 * width, width, out, *rows, formula=formula)
    return out


def _spreads(shape: Sequence[int], over: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], over[::-1], strict=False)
    return len(shape) <= len(over) and all(own in (1, size) for own, size in pairs)


def _map(code: Code, place: Place, width: Value, *arrays: Array, formula: Formula) -> None:
    out, *operands = (array.row(*place) for array in arrays)
    for part in code.parts(width):
        out[part] = formula(*(operand[part] for operand in operands))


def gelu(x: Tensor, approximate: str = "none") -> Tensor | None:
    return elementwise(_gelu_tanh, x) if approximate == "tanh" else None


clone = functools.partial(elementwise, _same)


def copy_(out: Tensor, x: Tensor) -> Tensor | None:
    return clone(x, out=out)


def roll(x: Tensor, shifts: int, dims: int | None = None) -> Tensor | None:
    if not (are_rows(x) and dims == -1 and isinstance(shifts, int) and 0 < shifts < x.shape[-1]):
        return None
    out = x.new_empty(x.shape)
    copy_(out[..., :shifts], x[..., -shifts:])
    copy_(out[..., shifts:], x[..., :-shifts])
    return out


def scatter_(out: Tensor, dim: int, index: Tensor, x: Tensor) -> Tensor | None:
    """Of whole rows, as into a KV cache."""
    if not (are_rows(out, x) and (dim, out.ndim, x.ndim) == (2, 4, 4) and index.shape == x.shape):
        return None
    fits = x.shape == (*out.shape[:2], 1, out.shape[3])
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
