"""The ways to a model: build one, train one, or load one."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs
import torch

from lmloom._corpus.order import training_order
from lmloom._devices import pick_device, seeded
from lmloom._display import Display
from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.callback import Progress
from lmloom._interfaces.model_source import ModelName, ModelSource
from lmloom._interfaces.part import Part
from lmloom._model import Model, PathLike
from lmloom._registry.discovery import catalog
from lmloom._run.folder import BEST, LATEST, SPEC, TOKENIZER, RunFolder, describe_run
from lmloom._run.tensors import read_state, read_weights
from lmloom._spec.layers import SpecSource, read_layers
from lmloom._spec.resolve import Draft
from lmloom._spec.schema import Spec
from lmloom._spec.write import as_table, with_learned_state
from lmloom._tables.origins import Layer, Origins
from lmloom._training.keeper import FolderKeeper, Keeper
from lmloom._training.loop import Loop
from lmloom._training.plan import plan_new, plan_resumed, with_intervals
from lmloom._training.reporter import Reporter
from lmloom._training.update import Updater


def build(spec: SpecSource, *, overrides: Mapping[str, Any] | None = None) -> Model:
    """An untrained model on the CPU. `[data]` is needed only to fit a tokenizer or a preset."""
    plan = plan_new(_draft(spec, overrides), training=False)
    return _new_model(plan.spec, plan.fingerprints)


def check(spec: SpecSource, *, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Raise what `train` would about a spec and its data, or return the spec in full, and sizes."""
    plan = plan_new(_draft(spec, overrides))
    for split in plan.splits.values():
        next(split.pieces())  # An empty one is refused.
    model = _new_model(plan.spec, plan.fingerprints)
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
    draft, display = _draft(spec, overrides), Display(progress)
    run = None if out is None else RunFolder(out)
    resumed = run if run and resume and run.has(LATEST) else None
    replace = overwrite or bool(resumed)
    if run:
        run.refuse_if_taken(replace=replace)
    plan = plan_resumed(draft, resumed) if resumed else plan_new(draft)

    tokens = plan.tokens("train", display)
    validation = plan.tokens("validation", display) if "validation" in plan.splits else None
    order = training_order(tokens, plan.spec)
    steps = plan.spec.train.total_steps(order.per_epoch / order.rows)
    full = attrs.evolve(plan.spec, train=with_intervals(plan.spec.train, steps))
    assert full.optimizer  # A spec for training is refused without one.

    device = pick_device(full.train.device)
    with seeded(full.seed, device), contextlib.ExitStack() as stack:
        model = Model(full, plan.fingerprints)
        model.head.start_as_unigram(tokens.frequencies)
        full.objective.set_up(model.to(device))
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


def load(
    model: PathLike,
    *,
    device: str | torch.device = "auto",
    checkpoint: Literal["best", "latest"] = "best",
    parts: Iterable[type[Part]] = (),
) -> Model:
    """Open a run folder or "source:name", in evaluation mode.

    `parts` are a run's classes that no plugin supplies.
    """
    target = pick_device(device)
    if checkpoint not in ("best", "latest"):
        raise LmloomError(f'checkpoint is "best" or "latest", not "{checkpoint}"')
    source, name = ModelName.parse(model).parts
    if source:
        return _source(source).open(name).to(target).eval()
    return _open(RunFolder(model), checkpoint, tuple(parts)).to(target).eval()


def _source(name: str) -> ModelSource:
    source = catalog().find(ModelSource.kind, name).load()()
    assert isinstance(source, ModelSource)
    return source


def _open(run: RunFolder, checkpoint: str, parts: Sequence[type[Part]]) -> Model:
    manifest, provenance = run.manifest(), run.provenance()
    names = [name for name in (BEST, LATEST) if run.has(name)]
    if not names:
        raise LmloomError(f"{run.path} has no checkpoint yet. Train it with --resume.")
    stored = Layer.read(run.path / SPEC)

    def resolved(*without: str) -> Spec:
        table = {key: value for key, value in stored.table.items() if key not in without}
        draft = Draft(Origins([attrs.evolve(stored, table=table)]), parts, provenance)
        return draft.resolve(Layer("no preset", {}), training=False)

    try:
        spec = resolved("callback")
    except SpecError:  # A model can be used without the parts that only served to train it.
        spec = resolved("callback", "optimizer", "schedule")
    run.warn_of_changed_plugins(spec)
    tokenizer = with_learned_state(spec.tokenizer, run.read_json(TOKENIZER))
    loaded = _new_model(attrs.evolve(spec, tokenizer=tokenizer), manifest["data"])
    read_weights(run.path / names[0 if checkpoint == "best" else -1], loaded)
    loaded.history = run.history()
    return loaded


def _draft(spec: SpecSource, overrides: Mapping[str, Any] | None) -> Draft:
    """The spec as written, with the fitted tokenizer where `tokenizer.from` names a model."""
    draft = Draft(read_layers(spec, overrides))
    table, origins, key = draft.given.get("tokenizer"), draft.origins, ("tokenizer", "from")
    if not isinstance(table, Mapping) or "from" not in table:
        return draft
    try:
        if not isinstance(table["from"], str | os.PathLike) or len(table) > 1:
            raise LmloomError("expected the name of a model, and no other key beside it")
        name = ModelName.parse(table["from"], origins.of(key).folder)
        tokenizer = load(name, device="cpu").tokenizer
    except LmloomError as error:
        raise SpecError(origins.main.label, [f"{origins.place(key)}: {error}"]) from None
    borrowed = Layer("tokenizer.from", {"tokenizer": tokenizer})
    return Draft(Origins([*origins.layers, borrowed], origins.main))


def _new_model(spec: Spec, fingerprints: Mapping[str, str]) -> Model:
    with seeded(spec.seed, torch.device("cpu")):
        return Model(spec, fingerprints)
