"""Large linear maps through oneDNN on AMD processors, where torch's default, MKL, is slower.

The choice follows from the processor and the sizes, never from a timing, so that results repeat.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LARGE = 2**18  # entries of a matrix; below that, oneDNN's set-up costs more than it saves


@functools.cache
def _onednn_is_faster() -> bool:
    processor = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    amd = processor.get("sse4a") and processor.get("avx512_f")
    return bool(amd and torch.backends.mkldnn.is_available())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. oneDNN's has no gradient, so it serves evaluation and generation."""
    plain = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or weight.numel() < _LARGE
    if plain or not (x.is_cpu and x.dtype == torch.float32 and x.numel() and _onednn_is_faster()):
        return F.linear(x, weight, bias)
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return outputs


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        plain = torch.compiler.is_compiling()  # The compiler makes its own choice.
        return (F.linear if plain else linear)(x, self.weight, self.bias)


def speed_up(model: nn.Module) -> None:
    """Every part's large `nn.Linear` gains, with no change to its code or its weights' names."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _LARGE:
            module.__class__ = Linear
