"""The model of a run, ready for its first step, and the steps that its budget pays for."""

import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from lmloom._api.building import new_model, refuse_if_too_large
from lmloom._api.model import Model
from lmloom._api.setting_up import TrainingData, set_up_with, target_counts
from lmloom._api.sharded import sharded_model
from lmloom._config.budgets import on_machine
from lmloom._config.spec import Spec
from lmloom._data.splits import Split
from lmloom._interfaces.budget import Budget
from lmloom._model.memory import refuse_if_batch_too_large
from lmloom._model.narrow import usable
from lmloom._model.narrowing import narrow
from lmloom._runtime.console import Console
from lmloom._runtime.devices import RNG_LOCK
from lmloom._runtime.distributed import World
from lmloom._training import rehearsal
from lmloom._training.acceleration import training_passes
from lmloom._training.checkpoints import Checkpoint
from lmloom._training.parallel import Parallel


def ready_model(
    spec: Spec,
    splits: Mapping[str, Split],
    base: Model | None,
    data: TrainingData,
    world: World,
    device: torch.device,
    console: Console,
    adapted: Checkpoint | None = None,
) -> Parallel[Model]:
    """A run with an adapter goes on from `adapted`, whose frozen weights its objective may use."""
    new = functools.partial(new_model, spec, splits, base, target_counts(data.train, spec))
    sharded = world.size > 1 and spec.train.parallel == "fsdp"
    refuse_if_too_large(spec, sharded=sharded)
    refuse_if_batch_too_large(spec, data.rows, data.step_tokens / data.rows, processes=world.size)
    if sharded:
        with RNG_LOCK:
            parallel = sharded_model(new, world, device, console, fresh=base is None)
        with parallel.usable():
            set_up_with(data, parallel.model, console)
        return parallel
    with RNG_LOCK:
        model = new().to(device)
    if adapted:
        adapted.fill(model)
    set_up_with(data, model, console)
    return Parallel(model, world)


def hold_frozen(parallel: Parallel[Model]) -> None:
    """At the width that `train.weights` asks for. Shards stay as they are."""
    model = parallel.model
    if not parallel.sharded:
        narrow(model, usable(model.spec.train.weights, model.device), frozen_only=True)


def fit_to_budget(
    parallel: Parallel[Model], data: TrainingData, started: float, stack: contextlib.ExitStack
) -> dict[str, Any]:
    """Set the steps in the model's spec, and return the plan. Its passes go on the `stack`.

    Any length that the spec has by now is the preset's, and is a limit.
    """
    model, world = parallel.model, parallel.world
    spec, options = model.spec, model.spec.train
    budget = on_machine(Budget.parse(options.budget or ""), model.device, world.size)
    weights = sum(w.parameter.numel() for w in model.weights() if w.role != "embedding")
    flops = budget.flops or (budget.seconds or 0) * budget.rate / 3
    about = (budget.tokens or flops / 6 / max(weights, 1)) / data.step_tokens
    stack.enter_context(training_passes(model, int(about), alone=world.size == 1))
    batches, even = functools.partial(data.batches, spec), data.dataset.stream
    costs = rehearsal.rehearse(parallel, batches, budget, even=even)
    spent = world.all_gather(time.perf_counter() - started)[0]
    affordable = costs.steps_in(budget, spent, data.held_out, data.step_tokens, options.eval_every)
    steps = min(affordable, data.steps(options)) if options.steps or options.epochs else affordable
    model.spec = attrs.evolve(spec, train=attrs.evolve(options, steps=steps, epochs=None))
    return {
        "budget": options.budget,
        "steps": steps,
        "tokens": round(steps * costs.tokens),
        "flops": costs.flops and steps * costs.flops,
        "declared_flops": steps * (costs.flops or 0) * costs.declared,
        "epochs": steps * data.rows / len(data.dataset),
        "limited_by_data": steps < affordable,
    }
