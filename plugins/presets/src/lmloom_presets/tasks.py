"""What every preset changes when the data is examples or prompts.

It goes by what the parts declare, and not by their names, so anyone's parts get the same.
"""

import math
from collections.abc import Mapping
from typing import Any

import lmloom
from lmloom_presets.given import capped, declared, number, part_in, value

BATCH_SIZE, CONTEXT = 32, 256
LONGEST_CONTEXT, LONGEST_WITH_WINDOWS = 8192, 1024
FEWEST_STEPS = 100
_PASS_TOKENS = 32_768
_FRAME, _TOKEN = 4, 3  # The special tokens round an example, and the bytes of a usual token.
_SPARING = {"pass_tokens": 512}  # On a CPU, larger passes take more memory and are no faster.


def explores(given: Mapping[str, Any]) -> bool:
    """Whether the objective takes prompts, and has the model write the answers in `prepare`."""
    objective = part_in(given.get("objective"), "objective")
    cls = objective if isinstance(objective, type) else type(objective)
    prepares = getattr(cls, "prepare", None) is not lmloom.Objective.prepare
    return getattr(objective, "answers", 1) is None and prepares


def compares_answers(given: Mapping[str, Any]) -> bool:
    """Whether a model that writes text learns from pairs of answers, as in DPO."""
    pairs = declared(given, "objective", "answers") == 2
    return bool(pairs and declared(given, "head", "outputs") == "tokens")


def has_answers(given: Mapping[str, Any]) -> bool:
    """Whether the data is examples with answers to learn, such as conversations."""
    return bool(declared(given, "data", "outputs") == "tokens")


def for_task(
    tables: dict[str, Any], corpus: lmloom.Statistics, given: Mapping[str, Any]
) -> dict[str, Any]:
    """A few passes over the examples. `tables` are what the preset chose for running text."""
    outputs, pretrained = declared(given, "head", "outputs"), value(given, "model", "from")
    per_epoch = corpus.documents / number(given, "train", "batch_size", BATCH_SIZE)
    steps = math.ceil(
        (3 if pretrained else 4) * per_epoch / number(given, "train", "accumulate", 1)
    )
    return (
        tables
        | (_pretrained(outputs, given) if pretrained else _from_scratch(outputs, tables, corpus))
        | {"train": {"steps": max(steps, FEWEST_STEPS), "batch_size": BATCH_SIZE}}
        | {"schedule": {"type": "linear", "warmup": 0.1, "decay": 0.9}}
    )


def for_preferences(tables: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """One pass in small batches, since more passes soon overfit, and answers are long."""
    return tables | _gently(given, 0.01) | {"train": {"epochs": 1, "batch_size": 8}}


def for_exploring(tables: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Each line of a text file is a prompt."""
    data = tables["data"] | {"documents": "line", "stream": False}
    train = {"steps": 100, "batch_size": BATCH_SIZE}
    return tables | _gently(given, 0.025) | {"data": data, "train": train}


def for_chat(
    tables: dict[str, Any], corpus: lmloom.Statistics, given: Mapping[str, Any]
) -> dict[str, Any]:
    """A few conversations are read three times, and many once."""
    train = {"epochs": min(max(round(6000 / corpus.documents), 1), 3), "batch_size": 8} | _SPARING
    schedule = {"type": "linear", "warmup": 0.1, "decay": 0.9}
    model = (
        {} if value(given, "model", "from") else {"model": tables["model"] | {"context": CONTEXT}}
    )
    return tables | model | {"train": train, "schedule": schedule}


def for_long_examples(
    tables: dict[str, Any], corpus: lmloom.Statistics, given: Mapping[str, Any]
) -> dict[str, Any]:
    """A new model's context holds the longest example, and a step comes in passes that fit."""
    if not corpus.longest or explores(given):
        return tables
    if not value(given, "model", "from"):
        in_windows = declared(given, "head", "outputs") in ("labels", "tags")
        usual = LONGEST_WITH_WINDOWS if in_windows else LONGEST_CONTEXT
        most = max(usual, number(given, "data", "max_length", usual))
        context = 2 ** math.ceil(math.log2(min(corpus.longest + _FRAME, most)))
        tables = tables | {"model": tables["model"] | {"context": max(context, CONTEXT)}}
    if value(given, "train", "batch_size") or value(given, "train", "accumulate"):
        return tables
    rows, passes = tables["train"]["batch_size"], 1
    while rows % 2 == 0 and rows * capped(given, corpus.longest / _TOKEN) > _PASS_TOKENS:
        rows, passes = rows // 2, passes * 2
    return tables | {"train": tables["train"] | {"batch_size": rows, "accumulate": passes}}


def for_adapters(tables: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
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


def _from_scratch(
    outputs: object, tables: Mapping[str, Any], corpus: lmloom.Statistics
) -> dict[str, Any]:
    encoder, answers = tables["encoder"], outputs == "tokens"
    if encoder["type"] == "transformer":
        encoder = encoder | {"direction": "prefix" if answers else "bidirectional"}
    scale = 0.5 if answers else 2  # A head of a few rows, which start at zero, can move fast.
    return {
        "tokenizer": {"type": "bpe", "vocab_size": min(4096, 257 + corpus.bytes // 150)},
        "model": tables["model"] | {"context": CONTEXT, "end_prompt": answers},
        "encoder": encoder,
        "regularizer": [{"type": "dropout", "rate": 0.1 if answers else 0.2}],
        "optimizer": {"type": "muon", "lr": 0.01, "embedding_scale": 3, "output_scale": scale},
    }
