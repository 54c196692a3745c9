"""The special tokens that a tokenizer puts round a text, and round a pair of texts."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import tokenizers
from tokenizers import models, processors

FIRST, SECOND = -1, -2  # stand for the texts among the ids of a frame


class Frame(NamedTuple):
    """`segments` has the token type of each of `pair`."""

    single: list[int]
    pair: list[int]
    segments: list[int]

    @classmethod
    def of(cls, engine: tokenizers.Tokenizer) -> Self:
        probe = tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a"))
        if engine.post_processor:
            probe.post_processor = engine.post_processor

        def ids(encoding: tokenizers.Encoding) -> list[int]:
            texts, marks = iter((FIRST, SECOND)), encoding.special_tokens_mask
            pairs = zip(encoding.ids, marks, strict=True)
            return [number if special else next(texts, SECOND) for number, special in pairs]

        pair = probe.encode("a", "a")
        return cls(ids(probe.encode("a")), ids(pair), pair.type_ids)

    @classmethod
    def ours(cls, bos: int, separator: list[int], end: list[int]) -> Self:
        """How lmloom lays texts out. The first segment ends with the separator's first token."""
        pair = [bos, FIRST, *separator, SECOND, *end]
        return cls([bos, FIRST, *end], pair, [int(place > 2) for place in range(len(pair))])

    @property
    def before(self) -> list[int]:
        return self.single[: self.single.index(FIRST)]

    @property
    def after(self) -> list[int]:
        return self.single[self.single.index(FIRST) + 1 :]

    @property
    def between(self) -> list[int]:
        return self.pair[self.pair.index(FIRST) + 1 : self.pair.index(SECOND)]

    def shown(self, engine: tokenizers.Tokenizer) -> str:
        return " ".join("$A" if i == FIRST else str(engine.id_to_token(i)) for i in self.single)

    def apply(self, engine: tokenizers.Tokenizer) -> None:
        names = {number: f"id{number}" for number in self.pair} | {FIRST: "$A", SECOND: "$B"}
        set_template(
            engine,
            " ".join(names[number] for number in self.single),
            " ".join(f"{names[n]}:{s}" for n, s in zip(self.pair, self.segments, strict=True)),
            {name: number for number, name in names.items() if number >= 0},
        )


def set_template(
    engine: tokenizers.Tokenizer, single: str, pair: str, ids: Mapping[str, int]
) -> None:
    """The templates call tokens by the keys of `ids`, as their spellings may hold anything."""
    tokens = [{"id": k, "ids": [i], "tokens": [engine.id_to_token(i)]} for k, i in ids.items()]
    engine.post_processor = processors.TemplateProcessing(single, pair, tokens)
