import attrs
import torch
from torch import Tensor, nn

import lmloom


@attrs.frozen
class GatedConv(lmloom.Encoder):
    """Residual layers of (x * W) sigmoid(x * V), where * is a causal convolution.

    After Dauphin et al. 2017, "Language Modeling with Gated Convolutional Networks", with layer
    norm in place of weight norm. An output sees 1 + layers (kernel - 1) tokens.
    """

    recurrent = True  # Each layer's last few inputs stand for a text of any length.

    width: int = lmloom.option(128, "Channels in each layer.", at_least=1)
    layers: int = lmloom.option(4, "Gated convolutions.", at_least=1)
    kernel: int = lmloom.option(4, "Positions that one convolution reads.", at_least=2)

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Stack([Layer(blueprint, self.kernel) for _ in range(self.layers)], self.width)


class Layer(nn.Module):
    def __init__(self, blueprint: lmloom.Blueprint, kernel: int) -> None:
        super().__init__()
        self.reach = kernel - 1
        self.norm = nn.LayerNorm(blueprint.width)
        self.conv = nn.Conv1d(blueprint.width, 2 * blueprint.width, kernel)
        self.site = blueprint.site("hidden", blueprint.width)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, past: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if past is None:
            past = x.new_zeros(x.size(0), self.reach, x.size(2))
        seen = torch.cat([past, self.norm(x)], dim=1)
        gated = nn.functional.glu(self.conv(seen.mT).mT)
        return x + self.site(gated, layout), seen[:, -self.reach :]


class Stack(nn.Module):
    def __init__(self, layers: list[Layer], width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, state: list[Tensor] | None
    ) -> tuple[Tensor, list[Tensor]]:
        pasts = []
        for depth, layer in enumerate(self.layers):
            x, past = layer(x, layout, None if state is None else state[depth])
            pasts.append(past)
        return self.norm(x), pasts
