"""The ways from a spec to a model: build one, check one, or train one."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch

from lmloom._corpus.examples import ExampleSet
from lmloom._devices import GENERATORS, default_modes, pick_device, seeded, true_float32
from lmloom._display import Display
from lmloom._errors import LmloomError
from lmloom._inference.examples import asks_objective
from lmloom._inheritance import with_base, with_tokenizer
from lmloom._interfaces.callback import Progress
from lmloom._interfaces.example import ExampleData
from lmloom._loading import blank_model, new_model, with_fingerprints
from lmloom._model import Model, PathLike
from lmloom._network.memory import advising_on_memory
from lmloom._network.weights import WeightReader, fill_weights, take_over
from lmloom._spec.layers import SpecSource, read_layers
from lmloom._spec.resolve import Draft
from lmloom._spec.write import as_table
from lmloom._storage.folder import LATEST, Description, RunFolder
from lmloom._team import Team
from lmloom._training.keeper import FolderKeeper, Follower, Keeper
from lmloom._training.loop import Loop
from lmloom._training.passes import compiling, recomputing, should_compile
from lmloom._training.plan import Course, Plan, plan_new
from lmloom._training.reporter import Reporter
from lmloom._training.resuming import plan_resumed
from lmloom._training.update import Updater

_TRAINING = threading.RLock()


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Threads share torch's generators, so their runs take turns."""
    with _TRAINING, default_modes():
        yield


def build(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    weights: WeightReader | None = None,
) -> Model:
    """An untrained model on the CPU. `[data]` is needed only to fit a tokenizer or a preset.

    `weights(name)` gives each tensor of its state dict, in place of fresh ones.
    """
    plan, base = _planned(Draft(read_layers(spec, overrides)), training=False)
    if weights is None:
        return _untrained(plan, base)
    model = blank_model(plan.spec, plan.fingerprints)
    fill_weights(model, weights, "the weights")
    return model


def check(
    spec: SpecSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    variant: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Raise what `train` would about a spec and its data, or return the spec in full, and sizes."""
    plan, base = _planned(Draft(read_layers(spec, overrides, variant)))
    for name, split in plan.splits.items():
        next(split.pieces())  # An empty one is refused.
        if isinstance(split.data, ExampleData):
            plan.examples(name)
    model = _untrained(plan, base)
    plan.spec.objective.set_up(model)
    return {
        "spec": as_table(plan.spec),
        "parameters": model.summary["parameters"],
        "vocab_size": model.tokenizer.size,
        "experiment": plan.experiment,
    }


@_one_at_a_time()
def train(
    spec: SpecSource,
    out: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    variant: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Model:
    """Train a spec, a file or a dict, and return the model at its best checkpoint.

    `out` is the run folder; without one nothing is saved. `overrides` are like `--set`:
    `{"train.steps": 500}`. So is `variant`, on top of those, but a part whose type it changes keeps
    its sizes, as in a sweep. `resume` continues the run in `out`, or starts it if there is none.
    """
    if resume and (overwrite or out is None):
        raise LmloomError("resuming needs the run's folder, and cannot go with overwriting it")
    team, draft = Team.launched(), Draft(read_layers(spec, overrides, variant))
    display, run = Display(progress and team.leads), None if out is None else RunFolder(out)
    resumed = run if run and resume and run.has(LATEST) else None
    written, replace = run if team.leads else None, overwrite or bool(resumed)
    if written:
        written.refuse_if_taken(replace=replace)
    plan, base = (
        (plan_resumed(with_tokenizer(draft), resumed), None) if resumed else _planned(draft)
    )
    course, experiment = plan.course(display), plan.experiment

    with contextlib.ExitStack() as stack:
        device = stack.enter_context(team.joined(pick_device(plan.spec.train.device)))
        if len(set(team.gathered((experiment, plan.spec.seed, bool(resumed))))) > 1:
            raise LmloomError("the processes do not all see the same spec, data and run folder")
        stack.enter_context(advising_on_memory(plan.spec.train))
        stack.enter_context(seeded(plan.spec.seed, device))
        with GENERATORS:
            model = new_model(course.spec, plan.fingerprints)
        if not (
            base and base.spec.head.outputs == model.spec.head.outputs and base.head.bias is None
        ):
            model.head.start_as_unigram(course.data.frequencies)  # It would upset a trained head.
        if base:
            take_over(model, base)
            del base
        stack.enter_context(_ready(model.to(device), course, display, team))

        keeper = Keeper() if team.leads else Follower()
        if written:
            description = Description.of(model, plan.fingerprints, experiment)
            keeper = FolderKeeper(written, description, model.history)
        loop = _loop(model, course, keeper, display, team)
        if written:
            stack.enter_context(written.locked())
            written.refuse_if_taken(replace=replace)  # Another may have come meanwhile.
        if resumed:
            (checkpoint := resumed.checkpoint(LATEST)).fill(model)
            loop.restore(checkpoint.state(), resumed.history())
        keeper.start(resumed=bool(resumed))
        loop.run()
    return model


@contextlib.contextmanager
def _ready(model: Model, course: Course, display: Display, team: Team) -> Iterator[None]:
    """The model as training needs it, for the length of the block."""
    spec = model.spec
    spec.objective.set_up(model)
    for examples in (course.data, course.validation if asks_objective(spec) else None):
        if isinstance(examples, ExampleSet):
            with display.bar("annotating", len(examples.examples)) as update:
                examples.annotate(model, update)
    with contextlib.ExitStack() as stack:
        if spec.train.precision == "float32":
            stack.enter_context(true_float32())
        if should_compile(model, course.steps):
            stack.enter_context(compiling(model))
        if spec.train.recompute:
            stack.enter_context(recomputing(model.encoder))
        if not team.leads:  # It has the same weights, but its own dropout.
            stack.enter_context(seeded(hash((spec.seed, team.rank)) % 2**63, model.device))
        yield


def _loop(model: Model, course: Course, keeper: Keeper, display: Display, team: Team) -> Loop:
    assert model.spec.optimizer  # A spec for training is refused without one.
    reporter = Reporter(display)
    return Loop(
        progress=Progress(
            model=model, steps=course.steps, history=model.history, folder=keeper.folder
        ),
        order=course.order,
        updater=Updater(model, model.spec.optimizer, team),
        validation=course.validation,
        keeper=keeper,
        callbacks=[reporter, *model.spec.callback] if team.leads else [],
        throughput=reporter.throughput,
        display=display,
        team=team,
    )


def _planned(draft: Draft, *, training: bool = True) -> tuple[Plan, Model | None]:
    """With the model that it starts from, if any."""
    draft.warn_of_dropped_options()
    draft, base = with_base(draft)
    plan = plan_new(draft, training=training)
    return attrs.evolve(plan, spec=with_fingerprints(plan.spec, base)), base


def _untrained(plan: Plan, base: Model | None) -> Model:
    with GENERATORS, seeded(plan.spec.seed, torch.device("cpu")):
        model = new_model(plan.spec, plan.fingerprints)
    if base:
        take_over(model, base)
    return model
