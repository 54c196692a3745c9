"""How a transformer tells one position from another."""

import torch
from torch import Tensor, nn

import lmloom


def _angles(context: int, width: int, base: float) -> Tensor:
    """[context, pairs]: position t turns pair i by t / base^(2i / width)."""
    return torch.arange(context)[:, None] * base ** -(torch.arange(0, width, 2) / width)


class Sinusoids(nn.Module):
    """The sine and the cosine of each of a position's angles."""

    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        angles = _angles(context, width, 10_000)
        waves = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]
        self.waves = nn.Buffer(waves, persistent=False)

    def forward(self, places: Tensor) -> Tensor:
        return self.waves[places]


class Absolute(nn.Module):
    """Adds a vector for each position, learned or fixed."""

    def __init__(self, blueprint: lmloom.Blueprint, *, learned: bool) -> None:
        super().__init__()
        self.table = (nn.Embedding if learned else Sinusoids)(blueprint.context, blueprint.width)
        for learnable in self.table.parameters():
            nn.init.normal_(learnable, std=0.1)

    def forward(self, x: Tensor, length: Tensor | None) -> tuple[Tensor, Tensor]:
        """`length`, [batch, 1], counts the positions before `x`, and comes back with them added."""
        if length is None:
            length = x.new_zeros(len(x), 1, dtype=torch.long)
        places = length + torch.arange(x.shape[1], device=x.device)
        return x + self.table(places), length + x.shape[1]


class Rotary(nn.Module):
    """Turns each pair of features (i, i + half) by an angle that grows with the position."""

    def __init__(self, width: int, context: int, base: float) -> None:
        super().__init__()
        angles = _angles(context, width - width % 2, base)[:, None]
        self.cos = nn.Buffer(torch.cat([angles.cos(), angles.cos()], -1), persistent=False)
        self.sin = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    def forward(self, x: Tensor, start: int) -> Tensor:
        _, time, _, width = x.shape  # [batch, time, heads, width]
        span = slice(start, start + time)
        if width % 2:  # The last feature has no partner, and stays as it is.
            return torch.cat([self(x[..., :-1], start), x[..., -1:]], -1)
        return torch.addcmul(x * self.cos[span], x.roll(width // 2, -1), self.sin[span])
