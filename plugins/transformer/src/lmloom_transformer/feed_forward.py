"""The part of a layer that works on each position alone."""

import abc
from collections.abc import Callable
from typing import Literal

import attrs
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "squared-relu": lambda x: (positive := F.relu(x)) * positive,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu-tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


class FeedForward(lmloom.Part):
    """Any part of this kind will do; it need not import this class."""

    kind = "feed_forward"
    law_variations = ("direction",)

    @abc.abstractmethod
    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        """A module whose `forward(inputs, layout)` keeps the shape [batch, time, width]."""


@attrs.frozen
class MLP(FeedForward):
    """Two linear maps with an activation between them."""

    expansion: float = lmloom.option(4.0, "The inner width, as a multiple of the outer.", above=0)
    activation: Literal["squared-relu", "relu", "gelu", "gelu-tanh", "silu"] = lmloom.option(
        "squared-relu", "The function between the maps."
    )
    gated: bool = lmloom.option(False, "The activation gates a third map; with silu, SwiGLU.")
    bias: bool = lmloom.option(False, "The maps add a bias.")

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Perceptron(self, blueprint.width)


class Perceptron(nn.Module):
    def __init__(self, options: MLP, width: int) -> None:
        super().__init__()
        inner = max(round(options.expansion * width), 1)
        self.activation = options.activation
        self.up = nn.Linear(width, inner, options.bias)
        self.gate = nn.Linear(width, inner, options.bias) if options.gated else None
        self.down = nn.Linear(inner, width, options.bias)
        for parameter in self.down.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, layout: lmloom.Layout) -> Tensor:
        activation, inner = ACTIVATIONS[self.activation], self.up(x)
        inner = activation(self.gate(x)) * inner if self.gate else activation(inner)
        outputs: Tensor = self.down(inner)
        return outputs
