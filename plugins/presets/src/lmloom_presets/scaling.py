"""The sizes that make the most of some FLOPs. docs/explanation/budgets.md supports each rule."""

import math
from collections.abc import Mapping
from typing import Any, Self

import attrs

import lmloom
from lmloom_presets.given import capped, number, uses, value

EXPANSION = 3
MOST_PASSES = 12

_WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, *range(1024, 8193, 256))
_FEWEST_STEPS = 300
_LADDER = [2.0**power for power in range(30, 90)]  # of FLOPs


@attrs.frozen
class Sizes:
    """The sizes of a run that reads `tokens`, from a corpus of about `corpus_tokens`."""

    flops: float  # those that the shape was chosen for
    width: int
    layers: int
    vocab_size: int
    context: int
    tokens: float
    corpus_tokens: float

    @classmethod
    def of(cls, budget: lmloom.Budget, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> Self:
        """The budget is rounded to a power of two, so that a near one gives the same model."""
        ladder = [cls._for_flops(flops, corpus, given) for flops in _LADDER]
        if budget.tokens:
            nearest = min(
                ladder, key=lambda size: abs(math.log(size.tokens / (budget.tokens or 1)))
            )
            nearest = attrs.evolve(nearest, tokens=budget.tokens)
        else:
            flops = budget.flops or (budget.seconds or 0) * budget.rate * _utilisation(budget)
            nearest = min(ladder, key=lambda size: abs(math.log(size.flops / flops)))
        if nearest.passes <= MOST_PASSES:
            return nearest
        largest = next((size for size in ladder if size.passes > MOST_PASSES), ladder[-1])
        return attrs.evolve(largest, tokens=MOST_PASSES * largest.corpus_tokens)

    @classmethod
    def _for_flops(cls, flops: float, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> Self:
        ideal = 96 * (flops / 4e12) ** (1 / 6)
        width = min(_WIDTHS, key=lambda width: abs(math.log(width / ideal)))
        pair = 2 * math.ceil(number(given, "encoder", "heads", 1))
        width = math.ceil(number(given, "encoder", "width", pair * math.ceil(width / pair)))
        layers = math.ceil(number(given, "encoder", "layers", max(round(width / 64), 2)))

        # Scripts of three bytes to a character have thousands of them, and about one to a token.
        dense = corpus.bytes > 2.5 * corpus.characters
        symbols = max(2500 * (width / 96) ** (4 / 3), min(32 * width, 2048))
        vocab_size = 2 ** math.floor(math.log2(symbols))
        vocab_size = min(vocab_size, max(corpus.bytes // 1000, 1024), 32_768) * (2 if dense else 1)
        vocab_size = max(min(vocab_size, 257 + corpus.bytes // 150), 257)
        vocab_size = math.ceil(number(given, "tokenizer", "vocab_size", vocab_size))
        per_token = 1.1 if dense else max(0.55 * math.log2(vocab_size) - 3.1, 1)
        by_letter = any(uses(given, "tokenizer", f"tokenizers:{name}") for name in ("byte", "char"))
        corpus_tokens = max(corpus.characters / (1 if by_letter else per_token), 1)

        context = min(max(2 ** round(math.log2(64 * (width / 112) ** 1.4)), 64), 2048)
        context = math.ceil(number(given, "model", "context", context))
        weights = layers * (4 + 2 * EXPANSION) * width**2 + width * vocab_size
        per_input = 6 * weights + 14 * layers * context * width
        return cls(flops, width, layers, vocab_size, context, flops / per_input, corpus_tokens)

    @property
    def passes(self) -> float:
        return self.tokens / self.corpus_tokens

    def batch(
        self, corpus: lmloom.Statistics, given: Mapping[str, Any], budget: lmloom.Budget
    ) -> dict[str, int]:
        """The rows of a pass, which have to fit in memory, and the passes of a step."""
        row = capped(given, self.context)
        if value(given, "data", "stream") is False:  # Each row holds one document.
            row = min(row, self.corpus_tokens / corpus.documents + 1)
        rows = min(2400 * (self.tokens / 2e6) ** 0.45, self.tokens / _FEWEST_STEPS) / row
        if value(given, "train", "batch_size"):
            return {}
        fitting = (2**22 if budget.device == "cpu" else 2**27) / (row * self.width * self.layers)
        accumulate = math.ceil(number(given, "train", "accumulate", max(rows / max(fitting, 1), 1)))
        rows /= accumulate
        size = max(round(rows), 1) if rows < 16 else 8 * round(rows / 8)
        return {"batch_size": size, "accumulate": accumulate}


def _utilisation(budget: lmloom.Budget) -> float:
    """The share of `budget.rate` that a run reaches."""
    return 0.4 if budget.bfloat16 else 0.3
