"""`lmloom.cost`: makes a model ready to train, and has the meter of FLOPs count a few steps."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from lmloom._api.building import new_model, refuse_if_too_large, set_up
from lmloom._api.loading import load
from lmloom._api.migrations import read_spec
from lmloom._api.model import Model
from lmloom._api.planning import resolve_new
from lmloom._api.preparation import ready_model
from lmloom._api.setting_up import TrainingData, set_up_with
from lmloom._config.layers import SpecSource
from lmloom._data.default_parts import open_corpus
from lmloom._errors import LmloomError
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.source import ModelName
from lmloom._model.memory import advising_on_memory
from lmloom._runtime.console import Console
from lmloom._runtime.devices import RNG_LOCK, default_modes, pick_device, seeded
from lmloom._runtime.distributed import SINGLE_PROCESS
from lmloom._training import rehearsal
from lmloom._training.acceleration import training_passes

MOST_CONTEXT = 32_768

_USUAL_CONTEXT = 1024  # at most, for a model that has no data
_QUIET = Console(False)


def cost(model: SpecSource, *, context: int | None = None) -> dict[str, Any]:
    """The parameters, the FLOPs of training and the cache of a run, "source:name" or a spec.

    It counts a few steps on the model's own data or, if it has none or `context` is given, on rows
    of so many random tokens. `modules` has each one's share, without those of the modules inside.
    """
    if context is not None and not 1 <= context <= MOST_CONTEXT:
        raise LmloomError(f"the context must be from 1 to {MOST_CONTEXT:,} tokens, not {context:,}")
    with RNG_LOCK, default_modes():
        opened, data = _opened(model)
        spec, replica, batches = opened.spec, Replica(opened), None
        if data and (context is None or (spec.data and spec.data.has_examples)):
            batches = rehearsal.scattered(data.batches(rehearsal.STEPS))
        window = spec.window
        context = context or (window if data else min(window, _USUAL_CONTEXT))
        if context > spec.model.context and not (
            spec.encoder.recurrent or spec.encoder.extrapolates
        ):
            raise LmloomError(
                f"this model cannot read {context:,} tokens: its context is {spec.model.context:,}"
            )
        with (
            advising_on_memory(spec.train),
            training_passes(replica, 1),
            rehearsal.trying_out(replica) as step,
        ):
            take_step = functools.partial(step.take, count=True)
            return step.flops.cost(opened, take_step, batches, context)


def _opened(source: SpecSource) -> tuple[Model, TrainingData | None]:
    """A model that is ready to train. One from a source is as fine-tuning would start it."""
    if isinstance(source, Mapping) or os.path.isfile(source):
        return _of_spec(source)
    model = None if ModelName.parse(source).parts[0] else load(source)
    if not (model and model.spec.optimizer):
        return _of_spec({"model": {"from": os.fspath(source)}})
    reader, data = model.spec.data, None
    try:
        data = TrainingData.of(model.spec, open_corpus(reader, _QUIET)) if reader else None
    except LmloomError as error:  # Random tokens can stand in for a text that has gone.
        if reader and reader.has_examples:
            raise LmloomError(f"the cost of {source} depends on its examples: {error}") from None
    if data:
        set_up_with(data, model, _QUIET)
    else:
        set_up(model)
    return model, data


def _of_spec(source: SpecSource) -> tuple[Model, TrainingData | None]:
    spec, corpus, base = resolve_new(read_spec(source), training=False)
    if not spec.optimizer:
        raise LmloomError("the cost of training depends on the optimizer, and the spec has none")
    device = pick_device(spec.train.device)
    with seeded(spec.seed, device):
        if corpus:
            data = TrainingData.of(spec, corpus)
            return ready_model(spec, corpus, base, data, SINGLE_PROCESS, device, _QUIET)[0], data
        refuse_if_too_large(spec)
        model = new_model(spec, corpus, base).to(device)
        set_up(model)
        return model, None
