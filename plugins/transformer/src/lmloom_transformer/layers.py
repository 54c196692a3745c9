"""The parts of a layer besides attention: the feed-forward, the norms and the residual stream."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom

if TYPE_CHECKING:
    from lmloom_transformer.transformer import Transformer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "squared-relu": lambda x: (positive := F.relu(x)) * positive,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu-tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


class NotItsName:
    """Refuses to compare a part with its own name, as False would pick another model unseen."""

    kind: ClassVar[str]
    _name: ClassVar[str]

    def __eq__(self: Any, other: Any) -> bool:
        if isinstance(other, str) and other == self._name:
            raise lmloom.LmloomError(
                f"{self.kind} is a part, and not its name. Write "
                f'isinstance({self.kind}, lmloom.get("{self.kind}", "{other}")).'
            )
        return type(other) is type(self) and attrs.astuple(other) == attrs.astuple(self)

    def __hash__(self) -> int:
        return hash(self._name)  # So a set or a dict of names compares too.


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


class Norm(lmloom.Part):
    """Stands wherever the transformer has a norm."""

    kind = "norm"
    law_variations = ("norm_position",)

    @abc.abstractmethod
    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        """A module whose `forward(x)` keeps the shape [..., blueprint.width]."""

    def bound(self, module: nn.Module) -> float:
        """What the length of an output of `module` can never exceed."""
        return math.inf


@attrs.frozen(eq=False)
class LayerNorm(NotItsName, Norm):
    """Subtracts the mean, divides by the standard deviation, and multiplies by a gain."""

    _name = "layer"

    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        return nn.LayerNorm(blueprint.width, transformer.norm_eps, bias=transformer.norm_bias)

    def bound(self, module: nn.Module) -> float:
        gain, *bias = module.parameters()
        return _longest(gain) + sum(vector.norm().item() for vector in bias)


@attrs.frozen(eq=False)
class RMSNorm(NotItsName, Norm):
    """Divides by the root mean square, and multiplies by a gain."""

    _name = "rms"

    zero_centered: bool = lmloom.option(False, "The gain is 1 + w, as in Gemma.")

    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        module = ZeroCentered if self.zero_centered else nn.RMSNorm
        return module(blueprint.width, transformer.norm_eps)

    def bound(self, module: nn.Module) -> float:
        return _longest(module.get_parameter("weight") + self.zero_centered)


class ZeroCentered(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], 1 + self.weight, self.eps)


def _longest(gain: Tensor) -> float:
    return math.sqrt(len(gain)) * gain.abs().max().item()


class Layer(Protocol):
    """A layer as a function of the stream. Its norms, its cache and the layout are seen to."""

    def __call__(self, x: Tensor) -> Tensor:
        """The stream after both blocks."""

    def attention(self, x: Tensor) -> Tensor:
        """What attention would add to the stream."""

    def feed_forward(self, x: Tensor) -> Tensor:
        """What the feed-forward would add to it."""


class Residual(lmloom.Part):
    """Takes the stream through the layers."""

    kind = "residual"
    law_variations = ("direction", "norm_position")

    @abc.abstractmethod
    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        """A module whose `forward(x, layers, layout)` keeps the shape [batch, time, width].

        It may call each `Layer` any number of times, but in the same order in every pass that
        follows a state.
        """


@attrs.frozen
class Sequential(Residual):
    """Each layer adds attention to the stream, and then the feed-forward of the sum."""

    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        return InTurn()


class InTurn(nn.Module):
    def forward(self, x: Tensor, layers: Sequence[Layer], layout: lmloom.Layout) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x


@attrs.frozen
class Parallel(Residual):
    """Attention and the feed-forward read the same stream, as in GPT-NeoX and PaLM."""

    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        return SideBySide()


class SideBySide(nn.Module):
    def forward(self, x: Tensor, layers: Sequence[Layer], layout: lmloom.Layout) -> Tensor:
        for layer in layers:
            x = x + layer.attention(x) + layer.feed_forward(x)
        return x
