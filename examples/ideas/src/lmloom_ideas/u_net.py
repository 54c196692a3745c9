import attrs
import torch
from lmloom_transformer import Layer, Residual, Transformer
from torch import Tensor, nn

import lmloom


@attrs.frozen
class UNet(Residual):
    """Each layer of the upper half also reads the output of its mirror image in the lower."""

    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        return Skips(transformer.layers // 2)


class Skips(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.ones(count))

    def forward(self, x: Tensor, layers: list[Layer], layout: lmloom.Layout) -> Tensor:
        outputs: list[Tensor] = []
        for mirror, layer in zip(reversed(range(len(layers))), layers, strict=True):
            skip = self.shares[mirror] * outputs[mirror] if mirror < len(self.shares) else 0
            outputs.append(x := layer(x + skip))
        return x
