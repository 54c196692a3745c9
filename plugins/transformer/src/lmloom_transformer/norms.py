"""What keeps the size of a vector in check."""

from __future__ import annotations

import abc
import math
from typing import TYPE_CHECKING

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom

if TYPE_CHECKING:
    from lmloom_transformer.transformer import Transformer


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


@attrs.frozen
class LayerNorm(Norm):
    """Subtracts the mean, divides by the standard deviation, and multiplies by a gain."""

    def build(self, blueprint: lmloom.Blueprint, transformer: Transformer) -> nn.Module:
        return nn.LayerNorm(blueprint.width, transformer.norm_eps, bias=transformer.norm_bias)

    def bound(self, module: nn.Module) -> float:
        gain, *bias = module.parameters()
        return _longest(gain) + sum(vector.norm().item() for vector in bias)


@attrs.frozen
class RMSNorm(Norm):
    """Divides by the root mean square, and multiplies by a gain."""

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
