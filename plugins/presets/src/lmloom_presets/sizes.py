"""The sizes of a new model's run. docs/explanation/budgets.md supports the rules."""

import math
from collections.abc import Mapping
from typing import Any, Self

import attrs

import lmloom
from lmloom_presets.given import attentions, capped, declared, number, uses, value, whole_layers

EXPANSION = 3

_WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, *range(1024, 8193, 256))
_ENOUGH_STEPS = 300
_LADDER = [2.0**power for power in range(30, 90)]  # of FLOPs

# A trial spends more of its FLOPs in the encoder, and fewer in the optimizer, as large runs do.
_STEP_TOKENS, _TRIAL_STEP_TOKENS = 2400, 5000  # in a run of two million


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
    def of(
        cls, budget: lmloom.Budget, corpus: lmloom.Statistics, given: Mapping[str, Any], most: float
    ) -> Self:
        """The sizes for a budget, or for the `most` passes if it would buy more.

        The budget is rounded to a power of two, so that a near one gives the same model.
        """
        ladder = [cls._for_flops(flops, corpus, given, budget.for_trial) for flops in _LADDER]
        if tokens := budget.tokens:
            nearest = min(ladder, key=lambda size: abs(math.log(size.tokens / tokens)))
            nearest = attrs.evolve(nearest, tokens=tokens)
        else:
            reached = 0.4 if budget.bfloat16 else 0.3  # the share of `budget.rate` that a run gets
            flops = budget.flops or (budget.seconds or 0) * budget.rate * reached
            nearest = min(ladder, key=lambda size: abs(math.log(size.flops / flops)))
        if nearest.passes <= most:
            return nearest
        largest = next((size for size in ladder if size.passes > most), ladder[-1])
        return attrs.evolve(largest, tokens=most * largest.corpus_tokens)

    @classmethod
    def _for_flops(
        cls, flops: float, corpus: lmloom.Statistics, given: Mapping[str, Any], for_trial: bool
    ) -> Self:
        width = width_near(96 * (flops / 4e12) ** (1 / 6), given)
        width, layers = _shape(width, max(round(width / 64), 2), given)

        # Scripts of three bytes to a character have thousands of them, and about one to a token.
        dense = corpus.bytes > 2.5 * corpus.characters
        symbols = max(2500 * (width / 96) ** (4 / 3), min(32 * width, 2048))
        symbols = max(symbols / 2, 1024) if for_trial else symbols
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

    def up_to(self, passes: float) -> Self:
        return attrs.evolve(self, tokens=min(self.tokens, passes * self.corpus_tokens))

    def batch(
        self, corpus: lmloom.Statistics, given: Mapping[str, Any], budget: lmloom.Budget
    ) -> dict[str, int]:
        """The rows of a pass, which have to fit in memory, and the passes of a step."""
        row = self._row(corpus, given)
        usual = _TRIAL_STEP_TOKENS if budget.for_trial else _STEP_TOKENS
        rows = min(usual * (self.tokens / 2e6) ** 0.45, self.tokens / _ENOUGH_STEPS) / row
        if value(given, "train", "batch_size"):
            return {}
        fitting = (2**22 if budget.device == "cpu" else 2**27) / (row * self.width * self.layers)
        accumulate = math.ceil(number(given, "train", "accumulate", max(rows / max(fitting, 1), 1)))
        rows /= accumulate
        size = max(round(rows), 1) if rows < 16 else 8 * round(rows / 8)
        return {"batch_size": size, "accumulate": accumulate}

    def step_tokens(
        self, corpus: lmloom.Statistics, given: Mapping[str, Any], train: Mapping[str, Any]
    ) -> float:
        """The tokens of a step, with the spec's own batch over the one planned in `train`."""
        if declared(given, "optimizer", "full_batch") is True:
            return self.corpus_tokens
        rows = (number(given, "train", k, train.get(k, 1)) for k in ("batch_size", "accumulate"))
        return math.prod(rows) * self._row(corpus, given)

    def _row(self, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> float:
        row = capped(given, self.context)
        if value(given, "data", "stream") is False:  # Each row holds one document.
            return min(row, self.corpus_tokens / corpus.documents + 1)
        return row


def width_near(ideal: float, given: Mapping[str, Any]) -> int:
    """A usual width that the spec's heads can share, unless the spec has its own."""
    width = min(_WIDTHS, key=lambda width: abs(math.log(width / ideal)))
    pair = 2 * math.ceil(number(given, "encoder", "heads", 1))
    return math.ceil(number(given, "encoder", "width", pair * math.ceil(width / pair)))


def _shape(width: int, layers: int, given: Mapping[str, Any]) -> tuple[int, int]:
    """A width and layers with about as many weights as these, in whole rounds of any lists."""
    whole = whole_layers(given, layers)
    if whole != layers and not value(given, "encoder", "layers"):
        width = width_near(width * math.sqrt(layers / whole), given)
    return width, math.ceil(number(given, "encoder", "layers", whole))


def heads_for(width: int, given: Mapping[str, Any]) -> dict[str, int]:
    """Wide heads, unless they do not suit the width or the spec's `kv_heads`."""
    heads = max(width // 64, 2)
    groups = (number({"": part}, "", "kv_heads", 1) for part in attentions(given))
    return {} if width % (2 * heads) or any(heads % count for count in groups) else {"heads": heads}


def reshaped(encoder: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A planned encoder, with room for the lists of a variant that it was not planned for."""
    layers = encoder.get("layers")
    if not layers or value(given, "encoder", "layers") or whole_layers(given, layers) == layers:
        return dict(encoder)
    width, layers = _shape(encoder["width"], layers, given)
    kept = {key: option for key, option in encoder.items() if key != "heads"}
    return kept | {"width": width, "layers": layers} | heads_for(width, given)
