"""Large linear maps without gradients, by the route that suits the processor and the sizes.

On AMD processors oneDNN beats torch's default, MKL. Elsewhere, for a few rows such as a batch of
prompts, MKL is faster with the matrix as the left factor. The choice never rests on a
timing, so that results repeat.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmloom._runtime.machine import PROCESSOR

LARGE = 2**18  # entries of a matrix; below that, oneDNN's set-up costs more than it saves
_FEW_ROWS = range(8, 33)

_AMD = PROCESSOR.get("sse4a") and PROCESSOR.get("avx512_f")
_ONEDNN, _MKL = _AMD and torch.backends.mkldnn.is_available(), torch.backends.mkl.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.numel() // x.shape[-1]
    tuned = rows > 0 if _ONEDNN else _MKL and rows in _FEW_ROWS
    if tuned and _is_plain_cpu_work(x) and weight.numel() >= LARGE:
        return (_by_onednn if _ONEDNN else _from_the_left)(x, weight, bias)
    return F.linear(x, weight, bias)


def _is_plain_cpu_work(x: Tensor) -> bool:
    watched = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    return x.is_cpu and x.dtype == torch.float32 and not watched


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
