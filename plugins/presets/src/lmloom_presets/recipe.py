"""The parts and rates of a run on a budget, round the sizes that scaling.py has chosen."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

import lmloom
from lmloom_presets.given import declared, number, uses, value
from lmloom_presets.scaling import EXPANSION, MOST_PASSES, Sizes

_LR = 0.02

# A table of n-grams learns a text by heart on its second pass. So it is used for a pass and a half,
# unless the budget allows so many passes that weight decay does better without it.
_TABLE_PASSES, _PASSES_WITHOUT = 1.5, 6
_WIDEST_WITH_TABLE, _TABLE_ENTRIES = 384, 2**26

# In so short a run, the table does the work of a first layer.
_ONE_LAYER_FLOPS, _ONE_LAYER_WIDTH = 3e12, 64


def on_budget(
    corpus: lmloom.Statistics, given: Mapping[str, Any], budget: lmloom.Budget, *, ngrams: bool
) -> dict[str, Any]:
    sizes = Sizes.of(budget, corpus, given)
    alone = budget.processes == 1  # Several would exchange the whole table in each step.
    ngrams = ngrams and alone and _suits_ngrams(sizes, given)
    if ngrams and sizes.flops <= _ONE_LAYER_FLOPS and not given.get("encoder"):
        shape = {"width": min(sizes.width, _ONE_LAYER_WIDTH), "layers": 1}
        sizes = Sizes.of(budget, corpus, {**given, "encoder": shape})
    most = _TABLE_PASSES if ngrams else MOST_PASSES
    sizes = attrs.evolve(sizes, tokens=min(sizes.tokens, most * sizes.corpus_tokens))
    train: dict[str, Any] = {**sizes.batch(corpus, given, budget), "epochs": most}
    if budget.bfloat16 and budget.device == "cpu" and _is_transformer(given):
        train["precision"] = "bfloat16"
    model: dict[str, Any] = {"context": sizes.context, "bias": True}
    if ngrams:
        rows = 2 ** math.ceil(math.log2(max(sizes.tokens / 4, 2)))
        rows = min(rows, 2**18, _TABLE_ENTRIES // sizes.width)
        model["embedding"] = {"type": "n-gram", "order": 3, "rows": rows}
    step_rows = number(given, "train", "batch_size", train.get("batch_size", 1))
    step_tokens = step_rows * train.get("accumulate", 1) * sizes.context
    return {
        "tokenizer": {"type": "bpe", "vocab_size": sizes.vocab_size},
        "model": model,
        "encoder": _encoder(sizes, given),
        "regularizer": [{"type": "dropout", "rate": 0.1}] if sizes.passes > 8 else [],
        "optimizer": _adamw(given) or _muon(sizes, given, sizes.corpus_tokens / step_tokens),
        "train": train,
    }


def _is_masked(given: Mapping[str, Any]) -> bool:
    return declared(given, "objective", "masked") is True


def _is_transformer(given: Mapping[str, Any]) -> bool:
    named = value(given, "encoder", "type") or not isinstance(given.get("encoder", {}), Mapping)
    return not named or uses(given, "encoder", "transformer:transformer")


def _suits_ngrams(sizes: Sizes, given: Mapping[str, Any]) -> bool:
    """Whether a table of n-grams would help. It needs an optimizer that takes sparse gradients."""
    by_row = declared(given, "optimizer", "takes_sparse", True) is True  # Muon's, by default
    causal = value(given, "encoder", "direction") in (None, "causal")
    usual = by_row and causal and not _is_masked(given)
    fits = sizes.passes < _PASSES_WITHOUT and sizes.width <= _WIDEST_WITH_TABLE
    return usual and fits and _is_transformer(given) and not value(given, "model", "embedding")


def _encoder(sizes: Sizes, given: Mapping[str, Any]) -> dict[str, Any]:
    """Another encoder gets the width, if it has such an option."""
    if not _is_transformer(given):
        name = str(value(given, "encoder", "type"))
        try:
            options = lmloom.describe("encoder", name)
        except lmloom.LmloomError:
            return {}
        has_width = any(option["name"] == "width" for option in options["options"])
        return {"type": name} | ({"width": sizes.width} if has_width else {})
    heads = max(sizes.width // 64, 2)
    return {
        "type": value(given, "encoder", "type") or "transformer",
        "width": sizes.width,
        "layers": sizes.layers,
        "direction": "bidirectional" if _is_masked(given) else "causal",
        "feed_forward": {"type": "mlp", "expansion": EXPANSION},
    } | ({} if sizes.width % (2 * heads) else {"heads": heads})


def _adamw(given: Mapping[str, Any]) -> dict[str, Any]:
    """If it is asked for, it gets separate rates as Muon does, or no comparison would be fair."""
    if not uses(given, "optimizer", "optimizers:adamw"):
        return {}
    return {"type": "adamw", "embedding_scale": 8.0, "output_scale": 1.5}


def _muon(sizes: Sizes, given: Mapping[str, Any], steps_per_pass: float) -> dict[str, Any]:
    """On text that comes round again, weight decay forgets within two thirds of a pass."""
    lr = number(given, "optimizer", "lr", _LR)
    decay = min(1.5 / (lr * steps_per_pass), 0.05 / lr) if sizes.passes > 2 else 0.0
    return {
        "type": "muon",
        "lr": _LR,
        "embedding_scale": 2.0,
        "table_scale": 2.0,
        "output_scale": float(f"{0.2 * math.sqrt(96 / sizes.width):.2g}"),
        "weight_decay": float(f"{decay:.2g}"),
    }
