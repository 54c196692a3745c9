"""The ways from a spec to a model: build one, check one, or train one."""

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from lmloom._corpus.examples import ExampleSet
from lmloom._corpus.order import training_order
from lmloom._devices import pick_device, seeded
from lmloom._display import Display
from lmloom._errors import LmloomError
from lmloom._inheritance import with_base, with_tokenizer
from lmloom._interfaces.callback import Progress
from lmloom._interfaces.example import ExampleData
from lmloom._loading import blank_model
from lmloom._model import Model, PathLike
from lmloom._network.weights import WeightReader, fill_weights, take_over
from lmloom._run.folder import LATEST, RunFolder, describe_run
from lmloom._run.tensors import read_state, read_weights
from lmloom._spec.layers import SpecSource, read_layers
from lmloom._spec.resolve import Draft
from lmloom._spec.write import as_table
from lmloom._training.keeper import FolderKeeper, Keeper
from lmloom._training.loop import Loop
from lmloom._training.plan import Plan, plan_new, plan_resumed, with_intervals
from lmloom._training.reporter import Reporter
from lmloom._training.update import Updater


def build(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    weights: WeightReader | None = None,
) -> Model:
    """An untrained model on the CPU. `[data]` is needed only to fit a tokenizer or a preset.

    `weights(name)` gives each tensor of its state dict, in place of fresh ones.
    """
    draft, base = with_base(Draft(read_layers(spec, overrides)))
    plan = plan_new(draft, training=False)
    if weights is None:
        return _new_model(plan, base)
    model = blank_model(plan.spec, plan.fingerprints)
    fill_weights(model, weights, "the weights")
    return model


def check(spec: SpecSource, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Raise what `train` would about a spec and its data, or return the spec in full, and sizes."""
    draft, base = with_base(Draft(read_layers(spec, overrides)))
    plan = plan_new(draft)
    for name, split in plan.splits.items():
        next(split.pieces())  # An empty one is refused.
        if isinstance(split.data, ExampleData):
            plan.examples(name)
    model = _new_model(plan, base)
    plan.spec.objective.set_up(model)
    return {
        "spec": as_table(plan.spec),
        "parameters": model.summary["parameters"],
        "vocab_size": model.tokenizer.size,
    }


def train(
    spec: SpecSource,
    out: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Model:
    """Train a spec, a file or a dict, and return the model at its best checkpoint.

    `out` is the run folder; without one nothing is saved. `overrides` are like `--set`:
    `{"train.steps": 500}`. `resume` continues the run in `out`, or starts it if there is none.
    """
    if resume and (overwrite or out is None):
        raise LmloomError("resuming needs the run's folder, and cannot go with overwriting it")
    draft, display = Draft(read_layers(spec, overrides)), Display(progress)
    run = None if out is None else RunFolder(out)
    resumed = run if run and resume and run.has(LATEST) else None
    replace = overwrite or bool(resumed)
    if run:
        run.refuse_if_taken(replace=replace)
    draft, base = (with_tokenizer(draft), None) if resumed else with_base(draft)
    plan = plan_resumed(draft, resumed) if resumed else plan_new(draft)

    data = plan.data("train", display)
    validation = plan.data("validation", display) if "validation" in plan.splits else None
    order = training_order(data, plan.spec)
    steps = plan.spec.train.total_steps(order.per_epoch / order.rows)
    full = attrs.evolve(plan.spec, train=with_intervals(plan.spec.train, steps))
    assert full.optimizer  # A spec for training is refused without one.

    device = pick_device(full.train.device)
    with seeded(full.seed, device), contextlib.ExitStack() as stack:
        model = Model(full, plan.fingerprints)
        model.head.start_as_unigram(data.frequencies)
        if base:
            take_over(model, base)
            del base
        full.objective.set_up(model.to(device))
        for examples in (data, None if full.head.labels else validation):
            if isinstance(examples, ExampleSet):
                with display.bar("annotating", len(examples.examples)) as update:
                    examples.annotate(model, update)
        if full.train.compile:
            model.encoder.compile()
        keeper = run and FolderKeeper(run, describe_run(full, plan.fingerprints), model.history)
        loop = Loop(
            progress=Progress(model=model, steps=steps, history=model.history),
            order=order,
            updater=Updater(model, full.optimizer),
            validation=validation,
            keeper=keeper or Keeper(),
            callbacks=[Reporter(display), *full.callback],
            display=display,
        )
        if run and keeper:
            stack.enter_context(run.locked())
            run.refuse_if_taken(replace=replace)  # Another may have come meanwhile.
            if resumed:
                read_weights(run.path / LATEST, model)
                loop.restore(read_state(run.path / LATEST), run.history())
            if resumed or not run.has_weights:
                keeper.begin(resumed=bool(resumed))
        loop.run()
    return model


def _new_model(plan: Plan, base: Model | None) -> Model:
    with seeded(plan.spec.seed, torch.device("cpu")):
        model = Model(plan.spec, plan.fingerprints)
    if base:
        take_over(model, base)
    return model
