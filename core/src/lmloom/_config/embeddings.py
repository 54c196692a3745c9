"""The embeddings that the core ships."""

import math

import attrs
import torch
from torch import Tensor, nn

from lmloom._interfaces.blueprint import Blueprint
from lmloom._interfaces.embedding import Embedding
from lmloom._interfaces.part import option


@attrs.frozen
class LearnedEmbedding(Embedding):
    """A learned vector for each symbol."""

    scaled: bool = option(False, "Multiply the inputs by sqrt(width), as Gemma does.")

    def build(self, blueprint: Blueprint) -> nn.Module:
        width = blueprint.width
        table = (ScaledTable if self.scaled else nn.Embedding)(blueprint.vocab_size, width)
        # A tied table must start small, or each symbol begins by predicting itself.
        small = blueprint.tied or self.scaled
        nn.init.normal_(table.weight, std=0.6 / math.sqrt(width) if small else 0.3)
        return table


class ScaledTable(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * math.sqrt(self.embedding_dim)


@attrs.frozen
class OneHotEmbedding(Embedding):
    """Each symbol is the basis vector of its index.

    An encoder of a fixed width needs a matrix to bring these to it, which is a learned table.
    """

    def build(self, blueprint: Blueprint) -> nn.Module:
        fits = blueprint.width == blueprint.vocab_size
        return OneHot(blueprint.width) if fits else LearnedEmbedding().build(blueprint)


class OneHot(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.embedding_dim = size
        self.one = nn.Buffer(torch.ones(()), persistent=False)  # It follows the model's `to`.

    @property
    def weight(self) -> Tensor:
        return torch.diag(self.one.expand(self.embedding_dim))

    def forward(self, ids: Tensor) -> Tensor:
        return self.one.new_zeros(*ids.shape, self.embedding_dim).scatter_(-1, ids[..., None], 1)


WORDS = {"learned": LearnedEmbedding(), "one-hot": OneHotEmbedding()}
"""With their default options, `model.embedding` holds these as their names."""


def as_part(embedding: str | Embedding) -> Embedding:
    return WORDS[embedding] if isinstance(embedding, str) else embedding
