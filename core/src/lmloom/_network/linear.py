"""Large linear maps without gradients, by the route that suits the processor and the sizes.

On AMD processors oneDNN beats torch's default, MKL. Elsewhere, for a few rows such as a batch of
prompts, MKL is faster with the matrix as the left factor. The choice never rests on a
timing, so that results repeat.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LARGE = 2**18  # entries of a matrix; below that, oneDNN's set-up costs more than it saves
_FEW_ROWS = range(8, 33)


@functools.cache
def _onednn_is_faster() -> bool:
    processor = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    amd = processor.get("sse4a") and processor.get("avx512_f")
    return bool(amd and torch.backends.mkldnn.is_available())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    plain = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or weight.numel() < _LARGE
    if plain or not (x.is_cpu and x.dtype == torch.float32 and x.numel()):
        return F.linear(x, weight, bias)
    if _onednn_is_faster():
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return outputs
    if x.numel() // x.shape[-1] in _FEW_ROWS and torch.backends.mkl.is_available():
        outputs = (weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)
        return outputs if bias is None else outputs.add_(bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        plain = torch.compiler.is_compiling()  # The compiler makes its own choice.
        return (F.linear if plain else linear)(x, self.weight, self.bias)


def speed_up(model: nn.Module) -> None:
    """Every part's large `nn.Linear` gains, with no change to its code or its weights' names."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _LARGE:
            module.__class__ = Linear
