"""The faster of torch's own routes, for the float32 products that the native kernels leave.

On AMD processors oneDNN beats the default, MKL. Elsewhere, for a few rows such as a batch of
prompts, MKL is faster with the matrix as the left factor. The choice never rests on a timing, so
that results repeat.
"""

import torch
from torch import Tensor

_FEW_ROWS = range(8, 33)

_PROCESSOR = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
_AMD = _PROCESSOR.get("sse4a") and _PROCESSOR.get("avx512_f")
_ONEDNN, _MKL = _AMD and torch.backends.mkldnn.is_available(), torch.backends.mkl.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`x @ weight.T + bias`, or None where torch's default is as fast."""
    dense = type(x) is Tensor and x.layout == weight.layout == torch.strided
    if not (dense and x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel()):
        return None
    if x.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return None  # torch broadcasts, or says what is wrong.
    if _ONEDNN:
        return _by_onednn(x, weight, bias)
    if _MKL and x.numel() // x.shape[-1] in _FEW_ROWS:
        return _from_the_left(x, weight, bias)
    return None


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return outputs


def _from_the_left(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The sum turns the result round as it goes, and far faster than `contiguous` would."""
    turned = (weight @ x.flatten(0, -2).T).T
    outputs = torch.add(turned, 0 if bias is None else bias, out=x.new_empty(turned.shape))
    return outputs.view(*x.shape[:-1], -1)
