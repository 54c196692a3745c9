import attrs
import torch
from lmloom_transformer import Norm, Transformer
from torch import Tensor, nn

import lmloom


@attrs.frozen
class DynamicTanh(Norm):
    """gain * tanh(alpha * x) + bias, in place of each norm (Zhu et al., 2025)."""

    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        return Squash(blueprint.width)


class Squash(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor([0.5]))
        self.gain, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * (self.alpha * x).tanh() + self.bias
