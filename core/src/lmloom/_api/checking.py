"""`lmloom.check`: all that `train` does before its first step."""

import contextlib
import itertools
import time
from collections.abc import Mapping
from typing import Any

import torch

from lmloom._api.building import new_model, refuse_if_too_large, set_up
from lmloom._api.counting import counts_of
from lmloom._api.manifest import code_of
from lmloom._api.migrations import read_spec
from lmloom._api.planning import experiment_of, resolve_new, tokenised
from lmloom._api.preparation import fit_to_budget, ready_model
from lmloom._api.setting_up import TrainingData
from lmloom._config.layers import SpecSource
from lmloom._config.serialize import as_table
from lmloom._config.spec import Spec
from lmloom._data.datasets import ExampleDataset
from lmloom._data.mixture import Mixture
from lmloom._interfaces.data import Data
from lmloom._interfaces.source import Files
from lmloom._model.memory import advising_on_memory
from lmloom._runtime.console import Console
from lmloom._runtime.devices import RNG_LOCK, current, default_modes, pick_device, seeded
from lmloom._runtime.distributed import SINGLE_PROCESS

_LARGE = 10**8  # bytes of a stream, which would take long to tokenise


def check(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    variant: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Raise what `train` would about a spec and its data, or return the spec in full, and sizes.

    `data` has the `records`, `turns`, `tokens` and `targets` that are read of each split, and any
    `dropped_examples` and `cut_examples`. A stream of over 100 MB is not counted.
    `ignored_fields` names those that the reader leaves out.
    If a budget is to set the steps, it tokenises the data, takes a few, and gives the `plan` too.
    A mixture is tokenised as well, to say how often each of its `sources` will be repeated.
    Of conversations it gives an `example`, as runs of `text` that are `scored` or not.
    """
    raw, quiet = read_spec(spec, overrides, variant), Console(False)
    planned: dict[str, Any] = {}
    resolved, splits, base = resolve_new(raw)
    counts = {}
    for name, split in splits.items():
        split.refuse_if_empty()
        assert resolved.data
        if name != "unlabelled" and (not resolved.data.stream or split.size <= _LARGE):
            tokens = tokenised(resolved, splits, name, quiet)
            counts[name] = counts_of(tokens, resolved, name)
            if name == "train" and "turns" in counts[name]:
                assert isinstance(tokens, ExampleDataset)
                planned["example"] = _first_row(tokens, resolved)
    device = pick_device(resolved.train.device) if raw.leaves_length_open else torch.device("cpu")
    mixed = isinstance(resolved.data, Mixture)
    data = TrainingData.of(resolved, splits, quiet) if mixed or raw.leaves_length_open else None
    with RNG_LOCK, seeded(resolved.seed, device), contextlib.ExitStack() as stack:
        if data and raw.leaves_length_open:
            stack.enter_context(default_modes())
            stack.enter_context(current(device))
            stack.enter_context(advising_on_memory(resolved.train))
            started = time.perf_counter()
            model, replica = ready_model(
                resolved, splits, base, data, SINGLE_PROCESS, device, quiet
            )
            planned["plan"] = fit_to_budget(replica, data, started, stack)
        else:
            refuse_if_too_large(resolved)
            set_up(model := new_model(resolved, splits, base))
    if data and mixed:
        planned["sources"] = data.sources(data.steps(model.spec.train))
    return {
        "spec": as_table(model.spec),
        "parameters": model.summary["parameters"],
        "vocab_size": model.tokenizer.size,
        "code": code_of(model.spec),
        "experiment": experiment_of(model.spec, splits),
        "data": counts,
        "ignored_fields": _ignored_fields(resolved.data),
    } | planned


def _ignored_fields(data: Data | None) -> list[str]:
    if data is None:
        return []
    if isinstance(data, Mixture):
        return sorted({name for source in data.sources for name in _ignored_fields(source.data)})
    files = [each for each in (data.train, data.validation, data.test) if isinstance(each, Files)]
    return sorted({name for each in files for name in data.ignored_fields(each.sources())})


def _first_row(examples: ExampleDataset, spec: Spec) -> list[dict[str, Any]]:
    row, tokenizer = examples.row(0), spec.tokenizer
    ids, scored = row.ids.tolist(), set()
    if not spec.head.judges and not examples.prompts:
        ids, scored = [*ids, int(row.targets[-1])], {place + 1 for place in row.places.tolist()}
    names = {symbol: name.encode() for name, symbol in tokenizer.special_ids.items()}
    spelled = [names.get(symbol) or tokenizer.vocabulary[symbol] for symbol in ids]
    return [
        {"text": b"".join(spelled[i] for i in run).decode(errors="replace"), "scored": is_scored}
        for is_scored, run in itertools.groupby(range(len(ids)), scored.__contains__)
    ]
