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
}


class FeedForward(lmloom.Part):
    """Any part of this kind will do; it need not import this class."""

    kind = "feed_forward"

    @abc.abstractmethod
    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        """A module whose `forward(inputs, layout)` keeps the shape [batch, time, width]."""


@attrs.frozen
class MLP(FeedForward):
    """Two linear maps with an activation between them."""

    expansion: float = lmloom.option(4.0, "The inner width, as a multiple of the outer.", above=0)
    activation: Literal["squared-relu", "relu", "gelu"] = lmloom.option(
        "squared-relu", "The function between the maps."
    )

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Perceptron(self, blueprint.width)


class Perceptron(nn.Module):
    def __init__(self, options: MLP, width: int) -> None:
        super().__init__()
        inner = max(round(options.expansion * width), 1)
        self.activation = options.activation
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, layout: lmloom.Layout) -> Tensor:
        outputs: Tensor = self.down(ACTIVATIONS[self.activation](self.up(x)))
        return outputs
