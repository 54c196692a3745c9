"""Hashed n-gram embeddings, which add memory to a model and almost no arithmetic."""

from collections.abc import Iterable
from typing import Self

import attrs
from torch import Tensor, nn

import lmloom
from lmloom_embeddings.tables import initialise

_MODULUS, _MULTIPLIER = 2**31 - 1, 1_103_515_245  # Their product fits in 64 bits.


@attrs.frozen
class NGram(lmloom.Embedding):
    """A token's own vector, plus one for each n-gram that ends at it, from a table by its hash."""

    order: int = lmloom.option(2, "The longest n-gram.", at_least=2, at_most=8)
    rows: int = lmloom.option(65_536, "Of the table that all n-grams share.", at_least=1)

    @property
    def look_back(self) -> int:  # type: ignore[override]
        return self.order - 1

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Tables(self.rows, blueprint)

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        return [cls(order=3, rows=64)]


class Tables(nn.Embedding):
    def __init__(self, rows: int, blueprint: lmloom.Blueprint) -> None:
        super().__init__(blueprint.vocab_size, blueprint.width)
        initialise(self, small=blueprint.tied)
        zeros = self.weight.new_zeros(rows, blueprint.width)
        self.ngrams = nn.Embedding.from_pretrained(zeros, freeze=False, sparse=True)

    def forward(self, input: Tensor) -> Tensor:  # [batch, time, order], each token's own id last
        code, *earlier = input.unbind(-1)[::-1]
        vectors = super().forward(code)
        for ids in earlier:
            code = ((code + 1) * _MULTIPLIER + ids) % _MODULUS
            vectors = vectors + self.ngrams(code % self.ngrams.num_embeddings)
        return vectors
