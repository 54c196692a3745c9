"""The presets. Their numbers were tuned on validation text in four scripts."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs

import lmloom
from lmloom_presets.given import capped, declared, number, value
from lmloom_presets.recipe import on_budget
from lmloom_presets.scaling import MOST_PASSES
from lmloom_presets.tasks import (
    compares_answers,
    explores,
    for_adapters,
    for_chat,
    for_exploring,
    for_long_examples,
    for_preferences,
    for_task,
    has_answers,
)

CONTEXT, BATCH_SIZE = 64, 16
VALIDATION_BYTES = 200_000
FEWEST_STEPS, MOST_STEPS = 50, 1500  # Even a step over a few tokens takes its time.
LONGEST_WINDOW, LONG_WINDOW = 16_384, 2048  # A model that reads more is tuned on the second.


@attrs.frozen
class Default(lmloom.Preset):
    """A two-layer transformer over BPE, trained with Muon for about a minute on two cores.

    A smaller corpus gets a smaller vocabulary, fewer steps and more dropout. A larger one gets
    the same minute, so give it a `train.budget`, for which it plans a run of its own. Beside
    `model.from` it fine-tunes instead: about one pass with AdamW, at a rate that fits the width.
    With a task it takes several passes over the examples, however long that is.
    """

    most_epochs: ClassVar[float] = 9
    ngrams: ClassVar[bool] = True
    """A plan for a budget may give it a table of n-grams."""

    minutes: ClassVar[float] = 1
    """The budget, in multiples of the tokens that the default takes in its minute."""

    def tables(self, width: int) -> dict[str, Any]:
        """What a variant puts in place of the default's tables, given the default's width."""
        return {}

    def fill(self, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
        held_out = float(f"{min(0.1, VALIDATION_BYTES / corpus.bytes):.1g}")
        plan = _fine_tuning if value(given, "model", "from") else self._from_scratch
        shared = {"data": {"type": "text", "validation": held_out}, "schedule": {"type": "linear"}}
        tables = shared | plan(corpus, given)
        if explores(given):
            tables = for_exploring(tables, given)
        elif compares_answers(given):
            tables = for_preferences(tables, given)
        elif "task" in given:
            tables = for_task(tables, corpus, given)
        elif has_answers(given):
            tables = for_chat(tables, corpus, given)
        return for_adapters(for_long_examples(tables, corpus, given), given)

    def plan(
        self, corpus: lmloom.Statistics, given: Mapping[str, Any], budget: lmloom.Budget
    ) -> dict[str, Any]:
        """A model that is given, or that is for a task, keeps its sizes, and gets only a length."""
        tables = super().plan(corpus, given, budget)
        if explores(given):
            return tables
        if value(given, "model", "from") or "task" in given or has_answers(given):
            return tables | {"train": tables["train"] | {"epochs": MOST_PASSES}}
        variant = {name: _without_sizes(table) for name, table in self.tables(0).items()}
        planned = on_budget(corpus, _under(variant, given), budget, ngrams=self.ngrams)
        return tables | _under(planned, variant)

    def _from_scratch(self, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
        # Scripts of three bytes to a character have thousands of them, and about one to a token.
        dense = corpus.bytes > 2.5 * corpus.characters
        vocab_size = min(2048 if dense else 1024, 257 + corpus.bytes // 150)
        tokens = corpus.characters / (1.1 if dense else 2.4)

        row = _row(given)
        if value(given, "data", "stream") is False:  # Each row holds one document.
            row = min(row, tokens / corpus.documents + 1)
        rows = number(given, "train", "batch_size", BATCH_SIZE)
        step_tokens = row * rows * number(given, "train", "accumulate", 1)
        if declared(given, "optimizer", "full_batch") is True:  # Each step is an epoch.
            step_tokens = tokens
        affordable = self.minutes * (550_000 if dense else 720_000)  # tokens
        steps = round(min(affordable, self.most_epochs * tokens) / step_tokens)
        steps = min(max(steps, FEWEST_STEPS), round(self.minutes * MOST_STEPS))
        epochs = number(given, "train", "steps", steps) * step_tokens / tokens
        dropout = _dropout(number(given, "train", "epochs", epochs) / self.most_epochs)

        heads = math.ceil(number(given, "encoder", "heads", 1))
        width = heads * math.ceil((96 if corpus.bytes > 50_000 else 64) / heads)
        direction = "bidirectional" if declared(given, "objective", "masked") is True else "causal"
        return {
            "tokenizer": {"type": "bpe", "vocab_size": vocab_size},
            "model": {"context": CONTEXT, "bias": True},
            "encoder": {"type": "transformer", "width": width, "layers": 2, "direction": direction},
            "projection": {"type": "softmax"},
            "objective": {"type": "mle"},
            "regularizer": [{"type": "dropout", "rate": dropout}],
            "optimizer": {"type": "muon"},
            "train": {"steps": steps, "batch_size": BATCH_SIZE},
        } | self.tables(width)


@attrs.frozen
class Transformer(Default):
    """A four-layer transformer that reads three times as much as the default's."""

    minutes = 3

    def tables(self, width: int) -> dict[str, Any]:
        return {"encoder": {"type": "transformer", "width": width, "layers": 4}}


@attrs.frozen
class LSTM(Default):
    """A one-layer LSTM over BPE, with its state carried between windows."""

    def tables(self, width: int) -> dict[str, Any]:
        return {
            "encoder": {"type": "lstm", "width": 2 * width, "layers": 1},
            "optimizer": {"type": "muon", "output_scale": 0.5},
        }


@attrs.frozen
class Masked(Default):
    """A bidirectional transformer trained with `mlm`. It learns from few of the tokens that it
    reads, so it reads four times as many."""

    most_epochs = 60
    minutes = 4

    def tables(self, width: int) -> dict[str, Any]:
        encoder = {"type": "transformer", "width": width, "layers": 2, "direction": "bidirectional"}
        return {"encoder": encoder, "objective": {"type": "mlm"}}


@attrs.frozen
class Sparse(Default):
    """The default's transformer with 1.5-entmax, whose samples never stray into the tail."""

    def tables(self, width: int) -> dict[str, Any]:
        return {"projection": {"type": "entmax"}}


@attrs.frozen
class Llama(Default):
    """The default's size in Llama's architecture, so that `export` can write it.

    With a budget it also splits text as Llama 3 does, so that llama.cpp can run it.
    """

    ngrams = False

    def plan(
        self, corpus: lmloom.Statistics, given: Mapping[str, Any], budget: lmloom.Budget
    ) -> dict[str, Any]:
        tables = super().plan(corpus, given, budget)
        if "tokenizer" not in tables:  # It comes with the model.
            return tables
        return tables | {"tokenizer": tables["tokenizer"] | {"split": "llama3"}}

    def tables(self, width: int) -> dict[str, Any]:
        encoder = {
            "type": "transformer",
            "width": width,
            "layers": 2,
            "norm": "rms",
            "attention": {"qk_norm": False},
            "feed_forward": {"activation": "silu", "gated": True, "expansion": 3},
        }
        return {"model": {"context": CONTEXT, "bias": False}, "encoder": encoder}


def _fine_tuning(corpus: lmloom.Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
    """The model brings its own parts, which `given` holds by now."""
    row, window = _row(given), {}
    if value(given, "data", "stream") is False:
        row = min(row, corpus.bytes / 4 / corpus.documents + 1)
    elif row > LONGEST_WINDOW and not value(given, "train", "window"):
        row, window = LONG_WINDOW, {"window": LONG_WINDOW}
    rows = max(round(CONTEXT * BATCH_SIZE / row), 1)
    step_tokens = row * number(given, "train", "batch_size", rows)
    steps = round(corpus.bytes / 4 / step_tokens / number(given, "train", "accumulate", 1))
    rate = float(f"{0.08 / number(given, 'encoder', 'width', 768):.1g}")
    return {
        "objective": "mlm" if value(given, "encoder", "direction") == "bidirectional" else "mle",
        "optimizer": {"type": "adamw", "lr": rate},
        "train": {"steps": min(max(steps, 20), MOST_STEPS), "batch_size": rows, **window},
    }


def _row(given: Mapping[str, Any]) -> float:
    return capped(given, number(given, "model", "context", CONTEXT))


def _dropout(repetition: float) -> float:
    """Only text that comes round again can be overfitted. 1 is the most epochs a preset takes."""
    return 0.0 if repetition < 0.28 else 0.1 if repetition < 0.88 else 0.2


def _without_sizes(table: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: option for key, option in table.items() if key not in ("width", "layers", "context")
    }


def _under(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Tables of the same name are merged, unless they name different types."""
    merged = {**lower, **upper}
    for name, table in upper.items():
        below = lower.get(name)
        if isinstance(table, Mapping) and isinstance(below, Mapping):
            same = table.get("type", below.get("type")) == below.get("type")
            merged[name] = {**below, **table} if same else table
    return merged
