"""The table of n-grams, with other ways to hash them and with more that a token looks up.

These are the options of one part because a model has one embedding, and they should add up.
"""

from collections.abc import Iterable
from typing import Any, Self

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom
from lmloom_embeddings.copies import Copies

_MODULUS, _MULTIPLIER = 2**31 - 1, 1_103_515_245  # Their product fits in 64 bits.
_SIGN_PATTERNS = 1021


@attrs.frozen
class Lookups(lmloom.get("embedding", "n-gram")):  # type: ignore[misc]
    """The embedding `n-gram`, which it equals until an option is set."""

    signs: bool = lmloom.option(
        False, "Each n-gram reads its row through its own signs, so others there are mere noise."
    )
    hashes: int = lmloom.option(
        1, "An n-gram's vector is joined from so many pieces, each by its own hash.", at_least=1
    )
    skips: int = lmloom.option(
        0, "Also look up the pairs that skip one token, and up to so many.", at_least=0
    )
    smear: bool = lmloom.option(False, "Add a learned share of the previous token's vector.")

    @property
    def look_back(self) -> int:
        return int(max(super().look_back, self.skips + 1))

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from super().conflicts(spec)
        if spec.encoder.width % self.hashes:
            yield f"a width of {spec.encoder.width} cannot be shared by {self.hashes} hashes"

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Tables(self, blueprint)

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        table: dict[str, Any] = {"order": 3, "rows": 64}
        return [cls(**table, signs=True, hashes=2, skips=1, smear=True, reach=9)]


class Tables(nn.Module):
    def __init__(self, options: Lookups, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        self.options, width = options, blueprint.width
        self.tokens = lmloom.get("embedding", "learned")().build(blueprint)
        zeros = torch.zeros(options.rows * options.hashes, width // options.hashes)
        self.ngrams = nn.Embedding.from_pretrained(zeros, freeze=False, sparse=True)
        self.ngrams.active_share = min((options.order - 1 + options.skips) / options.rows, 1)
        self.signs = nn.Buffer(torch.randn(_SIGN_PATTERNS, width).sign()) if options.signs else None
        self.smear = nn.Parameter(torch.zeros(width)) if options.smear else None
        self.copies = Copies(blueprint) if options.reach else None

    @property
    def weight(self) -> Tensor:
        matrix: Tensor = self.tokens.weight
        return matrix

    def forward(self, ids: Tensor) -> Tensor:  # [batch, time, look_back + 1], its own id last
        codes = self._codes(ids)
        pieces = [codes]
        for _ in range(self.options.hashes - 1):
            pieces.append(_hashed(pieces[-1], 0))
        found = self.ngrams(torch.stack(pieces, -1) % self.ngrams.num_embeddings).flatten(-2)
        if self.signs is not None:
            found = found * F.embedding(codes % _SIGN_PATTERNS, self.signs)
        vectors: Tensor = self.tokens(ids[..., -1]) + found.sum(-2)
        if self.smear is not None:
            vectors = vectors + self.smear * self.tokens(ids[..., -2])
        return vectors if self.copies is None else vectors + self.copies(ids)

    def _codes(self, ids: Tensor) -> Tensor:
        """A hash of each n-gram and each skipping pair that ends here: [batch, time, count]."""
        codes = [own := ids[..., -1]]
        for back in range(1, self.options.order):
            codes.append(_hashed(codes[-1], ids[..., -1 - back]))
        for skip in range(1, self.options.skips + 1):
            codes.append(_hashed(_hashed(own, -skip), ids[..., -2 - skip]))
        return torch.stack(codes[1:], -1)


def _hashed(code: Tensor, ids: Tensor | int) -> Tensor:
    return ((code + 1) * _MULTIPLIER + ids) % _MODULUS


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("embedding", "lookups", Lookups)
