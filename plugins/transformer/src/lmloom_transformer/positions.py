"""How a transformer tells one position from another."""

import attrs
import torch
from torch import Tensor, nn

import lmloom
from lmloom_transformer.mods import AttentionMod, Heads


class Positions(AttentionMod):
    """Acts in each layer, through the hooks of an attention mod, or once, on the inputs."""

    kind = "positions"

    extrapolates = True
    """It works at positions beyond `blueprint.context`, however well or badly."""

    def build_input(self, blueprint: lmloom.Blueprint) -> nn.Module | None:
        """A module whose `forward(inputs, layout)` marks the inputs with `layout.positions`."""
        return None


@attrs.frozen
class NoPositions(Positions):
    """No positions. A causal model can still count the tokens that it sees."""


@attrs.frozen
class ALiBi(Positions):
    """Each head subtracts the distance times a slope of its own (Press et al., 2022)."""

    def build(self, blueprint: lmloom.Blueprint, heads: Heads) -> nn.Module:
        return Slopes(heads.count)


class Slopes(nn.Module):
    """A geometric series down to 1/256. Heads beyond a power of two go between the first slopes."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        whole = 1 << (heads.bit_length() - 1)
        steps = torch.cat([torch.arange(whole) + 1.0, torch.arange(heads - whole) + 0.5])
        self.slopes = nn.Buffer(2 ** (-8 * steps / whole), persistent=False)

    def score_bias(self, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return -self.slopes[h] * (q_idx - kv_idx).abs()


@attrs.frozen
class Learned(Positions):
    """Adds a learned vector for each position of the context."""

    extrapolates = False

    def build_input(self, blueprint: lmloom.Blueprint) -> nn.Module:
        table = nn.Embedding(blueprint.context, blueprint.width)
        nn.init.normal_(table.weight, std=0.1)
        return Absolute(table)


@attrs.frozen
class Sinusoidal(Positions):
    """Adds the sines and cosines of Vaswani et al. (2017)."""

    def build_input(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Absolute(Sinusoids(blueprint.width))


class Absolute(nn.Module):
    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.table = table

    def forward(self, x: Tensor, layout: lmloom.Layout) -> Tensor:
        vectors: Tensor = self.table(layout.positions)
        return x + vectors.to(x.dtype)


class Sinusoids(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.angles = width, Angles(frequencies(width, 10_000))

    def forward(self, positions: Tensor) -> Tensor:
        angles = self.angles(positions)
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., : self.width]


def frequencies(width: int, base: float) -> Tensor:
    """Each position turns pair i of the features by 1 / base^(2i / width)."""
    return base ** -(torch.arange(0, width, 2) / width)


class Angles(nn.Module):
    """Position times frequency. There is no table, so a position costs nothing until it is used."""

    def __init__(self, frequencies: Tensor) -> None:
        super().__init__()
        # As integers, the bits of float32 are left alone when a model is cast to fewer.
        self.bits = nn.Buffer(frequencies.float().view(torch.int32), persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return positions[..., None] * self.bits.view(torch.float32)
