"""A vector for each symbol, and hashed n-grams, which add memory and almost no arithmetic."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import attrs
import torch
from torch import Tensor, nn

import lmloom
from lmloom_embeddings.copies import LONGEST, Copies

_MODULUS, _MULTIPLIER = 2**31 - 1, 1_103_515_245  # Their product fits in 64 bits.


class _NotItsName(lmloom.Embedding):
    """Refuses to be compared with its own name, also in a set or a dict of names."""

    _name: ClassVar[str]

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self: Any, other: Any) -> bool:
        if isinstance(other, str) and other == self._name:
            test = f'isinstance(embedding, lmloom.get("embedding", "{other}"))'
            raise lmloom.LmloomError(f"embedding is a part, and not its name. Write {test}.")
        return type(other) is type(self) and attrs.astuple(other) == attrs.astuple(self)


@attrs.frozen(eq=False)
class Learned(_NotItsName):
    """A learned vector for each symbol."""

    _name = "learned"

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


@attrs.frozen(eq=False)
class OneHot(_NotItsName):
    """Each symbol is the basis vector of its index.

    An encoder of a fixed width needs a matrix to bring these to it, which is a learned table.
    """

    _name = "one-hot"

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


@attrs.frozen
class NGram(lmloom.Embedding):
    """A token's own vector, plus one for each n-gram that ends at it, from a table by its hash.

    With a `reach` it copies too. It finds the longest match, of up to 8 tokens, for the text that
    ends at the token, and adds a vector for what came next there.
    """

    order: int = lmloom.option(2, "The longest n-gram.", at_least=2, at_most=8)
    rows: int = lmloom.option(65_536, "Of the table that all n-grams share, or 0.", at_least=0)
    reach: int = lmloom.option(
        0, "Copy from so many earlier tokens, even beyond the context.", at_least=0, at_most=2**16
    )
    optimizer: lmloom.Optimizer | None = lmloom.option(
        None, 'What updates the table, such as "row-adam", in place of the spec\'s optimizer.'
    )

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if own := self.optimizer:
            methods = ("step", "kept_weights")
            is_plain = all(getattr(type(own), m) is getattr(lmloom.Optimizer, m) for m in methods)
            if own.full_batch or not (is_plain and own.scheduled):
                yield "the table's optimizer must take plain steps, and follow the schedule"

    @property
    def look_back(self) -> int:  # type: ignore[override]
        return self.reach + LONGEST - 1 if self.reach else self.order - 1

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Tables(self, blueprint)

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        return [cls(order=3, rows=64), cls(rows=0, reach=40)]


class Tables(nn.Embedding):
    def __init__(self, options: NGram, blueprint: lmloom.Blueprint) -> None:
        super().__init__(blueprint.vocab_size, blueprint.width)
        initialise(self, small=blueprint.tied)
        self.order, self.ngrams = options.order, None
        if options.rows:
            zeros = self.weight.new_zeros(options.rows, blueprint.width)
            self.ngrams = nn.Embedding.from_pretrained(zeros, freeze=False, sparse=True)
            self.ngrams.active_share = min((options.order - 1) / options.rows, 1)
        self.copies = Copies(blueprint) if options.reach else None

    def forward(self, input: Tensor) -> Tensor:  # [batch, time, look_back + 1], its own id last
        code, *earlier = input[..., -self.order :].unbind(-1)[::-1]
        vectors = super().forward(code)
        if self.ngrams is not None:
            for ids in earlier:
                code = ((code + 1) * _MULTIPLIER + ids) % _MODULUS
                vectors = vectors + self.ngrams(code % self.ngrams.num_embeddings)
        return vectors if self.copies is None else vectors + self.copies(input)
