"""The presets. Their numbers were tuned on validation text in four scripts."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs

import lmloom
from lmloom_presets.given import capped, declared, looks_ahead, number, part_in, value, whole_layers
from lmloom_presets.recipe import BATCH_SIZE, Recipe
from lmloom_presets.sizes import reshaped

CONTEXT = 64
MOST_PASSES = 12
MINUTE = 750_000  # tokens
VALIDATION_BYTES = 200_000
MOST_STEPS = 1500  # Even a step over a few tokens takes its time.
LONGEST_WINDOW, LONG_WINDOW = 16_384, 2048  # A model that reads more is tuned on the second.


@attrs.frozen
class Default(lmloom.Preset):
    """A transformer over BPE that looks up n-grams and copies, trained with Muon.

    It plans the sizes for the corpus and a `train.budget`. With no budget it has two layers, and
    takes about a minute on two cores. Beside `model.from` it fine-tunes instead: about one pass
    with AdamW, at a rate that fits the width. With a task it takes several passes over the
    examples, however long that is.
    """

    most_epochs: ClassVar[float] = MOST_PASSES
    ngrams: ClassVar[bool] = True
    """It may look up n-grams, and copy."""

    minutes: ClassVar[float] = 1
    """Its length with no budget, in multiples of the default's."""

    def tables(self, width: int) -> dict[str, Any]:
        """What a variant lays over the default's tables, given the default's width."""
        return {}

    def fill(self, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
        held_out = float(f"{min(0.1, VALIDATION_BYTES / corpus.bytes):.1g}")
        plan = _fine_tuning if value(given, "model", "from") else self._from_scratch
        shared = {"data": {"type": "text", "validation": held_out}, "schedule": {"type": "linear"}}
        tables = shared | plan(corpus, given)
        if _explores(given):
            tables = _for_exploring(tables, given)
        elif _compares_answers(given):
            tables = _for_preferences(tables, given)
        elif "task" in given:
            tables = _for_task(tables, corpus, given)
        elif _has_answers(given):
            tables = _for_chat(tables, corpus, given)
        return _for_adapters(_for_long_examples(tables, corpus, given), given)

    def plan(
        self, corpus: lmloom.Statistics, given: Mapping[str, Any], budget: lmloom.Budget
    ) -> dict[str, Any]:
        """A model that is given, or that is for a task, keeps its sizes, and gets only a length."""
        tables = super().plan(corpus, given, budget)
        if _explores(given):
            return tables
        if value(given, "model", "from") or "task" in given or _has_answers(given):
            return tables | {"train": tables["train"] | {"epochs": MOST_PASSES}}
        sizes = "width", "layers", "context"
        variant = {name: _without(table, *sizes) for name, table in self.tables(0).items()}
        planned = self._recipe(corpus, _under(variant, given)).on_budget(budget)
        return tables | _under(planned, variant)

    def vary(self, tables: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        if "encoder" not in tables:  # It comes with the model.
            return tables
        return tables | {"encoder": reshaped(tables["encoder"], given)}

    def _from_scratch(self, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
        length = self.minutes * MINUTE, round(self.minutes * MOST_STEPS)
        width = self._recipe(corpus, given).without_budget(*length)["encoder"].get("width", 96)
        variant = self.tables(width)
        if layers := variant.get("encoder", {}).get("layers"):
            variant["encoder"] = variant["encoder"] | {"layers": whole_layers(given, layers)}
        planned = self._recipe(corpus, _under(variant, given)).without_budget(*length)
        if "task" in given:  # Their rates were tuned with the encoder's own defaults.
            planned["encoder"] = _without(planned["encoder"], "feed_forward", "heads")
        return _under(planned, variant)

    def _recipe(self, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> Recipe:
        has_examples = "task" in given or _has_answers(given) or _explores(given)
        is_text = "data" in given and not has_examples
        return Recipe(corpus, given, self.most_epochs, self.ngrams and is_text)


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

    It splits text as Llama 3 does, so that llama.cpp can run it.
    """

    ngrams = False

    def tables(self, width: int) -> dict[str, Any]:
        encoder = {
            "type": "transformer",
            "width": width,
            "layers": 2,
            "norm": "rms",
            "attention": {"type": "multi-head", "qk_norm": False},
            "feed_forward": {"type": "mlp", "activation": "silu", "gated": True, "expansion": 3},
        }
        tokenizer = {"type": "bpe", "split": "llama3"}
        return {"tokenizer": tokenizer, "model": {"bias": False}, "encoder": encoder}


def _fine_tuning(corpus: lmloom.Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
    """The model brings its own parts, which `given` holds by now."""
    row, window = capped(given, number(given, "model", "context", CONTEXT)), {}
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


def _without(table: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: option for key, option in table.items() if key not in keys}


def _under(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Tables of the same name are merged, unless they name different types."""
    merged = {**lower, **upper}
    for name, table in upper.items():
        below = lower.get(name)
        if isinstance(table, Mapping) and isinstance(below, Mapping):
            same = table.get("type", below.get("type")) == below.get("type")
            merged[name] = {**below, **table} if same else table
    return merged


# What every preset changes when the data is examples or prompts. It goes by what the parts
# declare, and not by their names, so anyone's parts get the same.

TASK_BATCH_SIZE, TASK_CONTEXT = 32, 256
LONGEST_CONTEXT, LONGEST_WITH_WINDOWS = 8192, 1024
FEWEST_TASK_STEPS = 100
_PASS_TOKENS = 32_768
_FRAME, _TOKEN = 4, 3  # The special tokens round an example, and the bytes of a usual token.
_SPARING = {"pass_tokens": 512}  # On a CPU, larger passes take more memory and are no faster.


def _explores(given: Mapping[str, Any]) -> bool:
    """Whether the objective takes prompts, and has the model write the answers in `prepare`."""
    objective = part_in(given.get("objective"), "objective")
    cls = objective if isinstance(objective, type) else type(objective)
    prepares = getattr(cls, "prepare", None) is not lmloom.Objective.prepare
    return getattr(objective, "answers", 1) is None and prepares


def _compares_answers(given: Mapping[str, Any]) -> bool:
    """Whether a model that writes text learns from pairs of answers, as in DPO."""
    pairs = declared(given, "objective", "answers") == 2
    return bool(pairs and declared(given, "head", "outputs") == "tokens")


def _has_answers(given: Mapping[str, Any]) -> bool:
    """Whether the data is examples with answers to learn, such as conversations."""
    return bool(declared(given, "data", "outputs") == "tokens")


def _for_task(
    tables: dict[str, Any], corpus: lmloom.Statistics, given: Mapping[str, Any]
) -> dict[str, Any]:
    """A few passes over the examples. `tables` are what the preset chose for running text."""
    outputs, pretrained = declared(given, "head", "outputs"), value(given, "model", "from")
    per_epoch = corpus.documents / number(given, "train", "batch_size", TASK_BATCH_SIZE)
    steps = math.ceil(
        (3 if pretrained else 4) * per_epoch / number(given, "train", "accumulate", 1)
    )
    return (
        tables
        | (
            _pretrained(outputs, given)
            if pretrained
            else _untrained(outputs, tables, corpus, given)
        )
        | {"train": {"steps": max(steps, FEWEST_TASK_STEPS), "batch_size": TASK_BATCH_SIZE}}
        | {"schedule": {"type": "linear", "warmup": 0.1, "decay": 0.9}}
    )


def _for_preferences(tables: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """One pass in small batches, since more passes soon overfit, and answers are long."""
    return tables | _gently(given, 0.01) | {"train": {"epochs": 1, "batch_size": 8}}


def _for_exploring(tables: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Each line of a text file is a prompt."""
    data = tables["data"] | {"documents": "line", "stream": False}
    train = {"steps": 100, "batch_size": TASK_BATCH_SIZE}
    return tables | _gently(given, 0.025) | {"data": data, "train": train}


def _for_chat(
    tables: dict[str, Any], corpus: lmloom.Statistics, given: Mapping[str, Any]
) -> dict[str, Any]:
    """A few conversations are read three times, and many once."""
    train = {"epochs": min(max(round(6000 / corpus.documents), 1), 3), "batch_size": 8} | _SPARING
    schedule = {"type": "linear", "warmup": 0.1, "decay": 0.9}
    if not value(given, "model", "from"):
        tables = tables | {"model": tables["model"] | {"context": TASK_CONTEXT}}
    return tables | {"train": train, "schedule": schedule}


def _for_long_examples(
    tables: dict[str, Any], corpus: lmloom.Statistics, given: Mapping[str, Any]
) -> dict[str, Any]:
    """A new model's context holds the longest example, and a step comes in passes that fit."""
    if not corpus.longest or _explores(given):
        return tables
    if not value(given, "model", "from"):
        in_windows = declared(given, "head", "outputs") in ("labels", "tags")
        usual = LONGEST_WITH_WINDOWS if in_windows else LONGEST_CONTEXT
        most = max(usual, number(given, "data", "max_length", usual))
        context = 2 ** math.ceil(math.log2(min(corpus.longest + _FRAME, most)))
        tables = tables | {"model": tables["model"] | {"context": max(context, TASK_CONTEXT)}}
    if value(given, "train", "batch_size") or value(given, "train", "accumulate"):
        return tables
    rows, passes = tables["train"]["batch_size"], 1
    while rows % 2 == 0 and rows * capped(given, corpus.longest / _TOKEN) > _PASS_TOKENS:
        rows, passes = rows // 2, passes * 2
    return tables | {"train": tables["train"] | {"batch_size": rows, "accumulate": passes}}


def _for_adapters(tables: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """AdamW gets the higher rate that an adapter asks for, and no weight decay."""
    adapters = given.get("adapter")
    listed = adapters if isinstance(adapters, list | tuple) else [adapters]
    factor = math.prod(getattr(part_in(entry, "adapter"), "lr_factor", 1) for entry in listed)
    optimizer = tables["optimizer"]
    if factor == 1 or optimizer["type"] != "adamw":
        return tables
    rate = float(f"{min(factor * optimizer['lr'], 0.003):.1g}")
    return tables | {"optimizer": optimizer | {"lr": rate, "weight_decay": 0}}


def _gently(given: Mapping[str, Any], rate: float) -> dict[str, Any]:
    rate /= number(given, "encoder", "width", 768)
    return {"optimizer": {"type": "adamw", "lr": float(f"{rate:.1g}"), "weight_decay": 0}}


def _pretrained(outputs: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """The head is as transformers has it, so that the model exports."""
    causal = value(given, "encoder", "direction") in (None, "causal")
    rate = (0.08 if outputs == "tags" else 0.04) / number(given, "encoder", "width", 768)
    tables: dict[str, Any] = {"optimizer": {"type": "adamw", "lr": float(f"{rate:.1g}")}}
    if outputs in ("labels", "reward"):
        tables["head"] = {"reads": "last"} if causal else {"reads": "first", "transform": "tanh"}
    if outputs == "tokens":  # To a model of running text, an EOS says to forget what came before.
        tables["model"] = {"end_prompt": not causal}
    return tables


def _untrained(
    outputs: object, tables: Mapping[str, Any], corpus: lmloom.Statistics, given: Mapping[str, Any]
) -> dict[str, Any]:
    encoder, answers = tables["encoder"], outputs == "tokens"
    if encoder.get("type") == "transformer" and looks_ahead(given):
        encoder = encoder | {"direction": "prefix" if answers else "bidirectional"}
    scale = 0.5 if answers else 2  # A head of a few rows, which start at zero, can move fast.
    return {
        "tokenizer": {"type": "bpe", "vocab_size": min(4096, 257 + corpus.bytes // 150)},
        "model": tables["model"] | {"context": TASK_CONTEXT, "end_prompt": answers},
        "encoder": encoder,
        "regularizer": [{"type": "dropout", "rate": 0.1 if answers else 0.2}],
        "optimizer": {"type": "muon", "lr": 0.01, "embedding_scale": 3, "output_scale": scale},
    }
