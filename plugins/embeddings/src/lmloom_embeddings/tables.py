"""A vector for each symbol, be it learned or fixed."""

import math

import attrs
import torch
from torch import Tensor, nn

import lmloom


@attrs.frozen
class Learned(lmloom.Embedding):
    """A learned vector for each symbol."""

    scaled: bool = lmloom.option(False, "Multiply the inputs by sqrt(width), as Gemma does.")

    def input_scale(self, width: int) -> float:
        return math.sqrt(width) if self.scaled else 1.0

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        table = nn.Embedding(blueprint.vocab_size, blueprint.width)
        initialise(table, small=blueprint.tied or self.scaled)
        return table


def initialise(table: nn.Embedding, *, small: bool) -> None:
    """A tied table must start `small`, or each symbol begins by predicting itself."""
    nn.init.normal_(table.weight, std=0.6 / math.sqrt(table.embedding_dim) if small else 0.3)


@attrs.frozen
class OneHot(lmloom.Embedding):
    """Each symbol is the basis vector of its index.

    An encoder of a fixed width needs a matrix to bring these to it, which is a learned table.
    """

    def own_width(self, vocab_size: int) -> int:
        return vocab_size

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        fits = blueprint.width == blueprint.vocab_size
        return BasisVectors(blueprint.width) if fits else Learned().build(blueprint)


class BasisVectors(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.embedding_dim = size
        self.one = nn.Buffer(torch.ones(()), persistent=False)  # It follows the model's `to`.

    @property
    def weight(self) -> Tensor:
        return torch.diag(self.one.expand(self.embedding_dim))

    def forward(self, ids: Tensor) -> Tensor:
        return self.one.new_zeros(*ids.shape, self.embedding_dim).scatter_(-1, ids[..., None], 1)
