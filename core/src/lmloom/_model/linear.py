"""Large linear maps without gradients, by the route that suits the processor and the sizes.

The installed kernels are asked first. Of torch's routes, on AMD processors oneDNN beats the
default, MKL. Elsewhere, for a few rows such as a batch of prompts, MKL is faster with the matrix as
the left factor. The choice never rests on a timing, so that results repeat.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmloom._model.kernels import kernels_for
from lmloom._runtime.machine import PROCESSOR

LARGE = 2**18  # entries of a matrix; below that, oneDNN's set-up costs more than it saves
_FEW_ROWS = range(8, 33)

_AMD = PROCESSOR.get("sse4a") and PROCESSOR.get("avx512_f")
_ONEDNN, _MKL = _AMD and torch.backends.mkldnn.is_available(), torch.backends.mkl.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.numel() < LARGE or not _is_plain_inference(x):
        return F.linear(x, weight, bias)
    if (native := kernels_for(x.device).linear(x, weight, bias, None)) is not None:
        return native
    rows = x.numel() // x.shape[-1]
    if x.is_cpu and (rows > 0 if _ONEDNN else _MKL and rows in _FEW_ROWS):
        return (_by_onednn if _ONEDNN else _from_the_left)(x, weight, bias)
    return F.linear(x, weight, bias)


def narrow_linear(x: Tensor, held: Tensor, bias: Tensor | None, scales: Tensor | None) -> Tensor:
    """As `linear` with the matrix `widened(held, scales)`, which is never made whole."""
    plain = _is_plain_inference(x)
    if plain and (native := kernels_for(x.device).linear(x, held, bias, scales)) is not None:
        return native
    rounds = x.is_cuda or (x.is_cpu and torch.is_autocast_enabled("cpu"))
    if rounds and held.dtype == torch.bfloat16:  # Those products want both factors so.
        outputs = F.linear(x.bfloat16(), held).to(x.dtype)
    elif x.requires_grad and torch.is_grad_enabled():
        outputs = _Frozen.apply(x, held)  # type: ignore[no-untyped-call]
    else:
        parts = blocks(held, 2**20 if x.is_cpu else 2**26)
        outputs = torch.cat([linear(x, widened(held[rows]), None) for rows in parts], -1)
    outputs = outputs if scales is None else outputs * scales
    return outputs if bias is None else outputs + bias


class _Frozen(torch.autograd.Function):
    """Autograd would keep the widened matrix until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, held: Tensor) -> Tensor:
        ctx.held = held
        return linear(x, widened(held), None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return linear(gradient, widened(ctx.held).T.to(gradient.dtype), None), None


def widened(held: Tensor, scales: Tensor | None = None) -> Tensor:
    wide = held if held.dtype == torch.float64 else held.float()
    return wide if scales is None else wide * scales[..., None]


def blocks(matrix: Tensor, entries: int) -> Iterator[slice]:
    """Its rows, about so many entries at a time."""
    size = max(entries // matrix.shape[1], 1)
    return (slice(start, start + size) for start in range(0, len(matrix), size))


def _is_plain_inference(x: Tensor) -> bool:
    watched = torch.is_grad_enabled() or (x.is_cpu and torch.is_autocast_enabled("cpu"))
    return x.dtype == torch.float32 and not watched


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return outputs


def _from_the_left(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The sum turns the result round as it goes, and far faster than `contiguous` would."""
    turned = (weight @ x.flatten(0, -2).T).T
    outputs = torch.add(turned, 0 if bias is None else bias, out=x.new_empty(turned.shape))
    return outputs.view(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        plain = torch.compiler.is_compiling()  # The compiler makes its own choice.
        return (F.linear if plain else linear)(x, self.weight, self.bias)
