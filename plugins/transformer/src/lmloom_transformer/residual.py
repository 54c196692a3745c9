"""How the layers read and write the residual stream."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import attrs
from torch import Tensor, nn

import lmloom

if TYPE_CHECKING:
    from lmloom_transformer.transformer import Transformer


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
