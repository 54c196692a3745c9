"""`lmloom.check`: all that `train` does before its first step."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import torch

from lmloom._api.building import new_model, refuse_if_too_large, set_up
from lmloom._api.manifest import code_of
from lmloom._api.migrations import read_spec
from lmloom._api.planning import experiment_of, resolve_new
from lmloom._api.preparation import fit_to_budget, ready_model
from lmloom._api.setting_up import TrainingData
from lmloom._config.layers import SpecSource
from lmloom._config.serialize import as_table
from lmloom._model.memory import advising_on_memory
from lmloom._runtime.console import Console
from lmloom._runtime.devices import RNG_LOCK, current, default_modes, pick_device, seeded
from lmloom._runtime.distributed import SINGLE_PROCESS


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
    `notes` has what it found in the data, as the lines that the command prints.
    """
    raw, quiet = read_spec(spec, overrides, variant), Console(False)
    planned: dict[str, Any] = {}
    resolved, corpus, base = resolve_new(raw)
    assert corpus
    device = pick_device(resolved.train.device) if raw.leaves_length_open else torch.device("cpu")
    data = TrainingData.of(resolved, corpus) if raw.leaves_length_open else None
    with RNG_LOCK, seeded(resolved.seed, device), contextlib.ExitStack() as stack:
        if data:
            stack.enter_context(default_modes())
            stack.enter_context(current(device))
            stack.enter_context(advising_on_memory(resolved.train))
            started = time.perf_counter()
            model, replica = ready_model(
                resolved, corpus, base, data, SINGLE_PROCESS, device, quiet
            )
            planned["plan"] = fit_to_budget(replica, data, started, stack)
        else:
            refuse_if_too_large(resolved)
            model = new_model(resolved, corpus, base)
            set_up(model)
    return {
        "spec": as_table(model.spec),
        "parameters": model.summary["parameters"],
        "vocab_size": model.tokenizer.size,
        "code": code_of(model.spec),
        "experiment": experiment_of(model.spec, corpus),
        "notes": [],
        **corpus.report(model.spec),
        **planned,
    }
