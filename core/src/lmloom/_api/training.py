"""`lmloom.train`: prepares the data, the model and the run folder for the Trainer."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from lmloom._api.code_changes import code_changes
from lmloom._api.loading import blank_model
from lmloom._api.migrations import read_spec
from lmloom._api.model import Model, PathLike
from lmloom._api.planning import experiment_of, inputs_of, resolve_new
from lmloom._api.preparation import (
    as_main_sees,
    fit_to_budget,
    hold_frozen,
    opening_models,
    ready_model,
)
from lmloom._api.resuming import kept_intervals, resolve_resumed, with_code_changes
from lmloom._api.run_folder import LATEST, FolderCheckpointer, RunFolder, RunMetadata
from lmloom._api.setting_up import TrainingData, in_words
from lmloom._config.layers import SpecSource
from lmloom._errors import LmloomError
from lmloom._interfaces.callback import Progress
from lmloom._model.memory import advising_on_memory
from lmloom._runtime.console import Console
from lmloom._runtime.devices import default_modes, pick_device, seeded
from lmloom._runtime.distributed import World
from lmloom._training.acceleration import training_passes
from lmloom._training.checkpoints import Checkpointer, Follower
from lmloom._training.step import Step
from lmloom._training.trainer import Trainer, ValidationHistory

_TRAINING = threading.RLock()


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Threads share torch's generators, so their runs take turns."""
    with _TRAINING, default_modes():
        yield


@_one_at_a_time()
def train(
    spec: SpecSource,
    out: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    variant: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    branch: PathLike | None = None,
    allow_code_change: bool = False,
    progress: bool = True,
) -> Model:
    """Train a spec, a file or a dict, and return the model at its best checkpoint.

    `out` is the run folder; without one nothing is saved. `overrides` are like `--set`:
    `{"train.steps": 500}`. So is `variant`, on top of those, but as in a sweep it leaves the other
    parts as the preset has planned them. `resume` continues the run in `out`, or starts it if there
    is none. `branch` starts it from the latest checkpoint of another run, whose schedule it may
    change. Both refuse parts whose code has changed, unless you `allow_code_change`.
    """
    if resume and (overwrite or out is None):
        raise LmloomError("resuming needs the run's folder, and cannot go with overwriting it")
    world = World.from_environment()
    console = Console(progress and world.is_main)
    raw = read_spec(spec, overrides, variant)
    run = None if out is None else RunFolder(out)
    resuming = bool(run and resume and run.has(LATEST))
    if run and world.is_main:
        run.refuse_if_taken(replace=overwrite or resuming)
    earlier = run if resuming else None if branch is None else _trunk(RunFolder(branch), run)

    # The spec and the data
    if earlier:
        resolved, corpus = resolve_resumed(raw, earlier, console, branching=not resuming)
        base = None
        if world.is_main:
            changes = code_changes(earlier, resolved, allowed=allow_code_change)
    else:
        with opening_models(raw, world):
            resolved, opened, base = resolve_new(raw, console=console)
        assert opened
        corpus = opened
    planning = raw.leaves_length_open and not earlier
    data, started = TrainingData.of(resolved, corpus), time.perf_counter()

    with contextlib.ExitStack() as stack:
        # The model
        device = stack.enter_context(world.initialized(pick_device(resolved.train.device)))
        resolved = as_main_sees(resolved, world)
        experiment = experiment_of(resolved, corpus)
        seen = inputs_of(resolved, corpus) if world.size > 1 else None  # A part may read its rank.
        if len(set(world.all_gather((seen, resolved.seed, resuming)))) > 1:
            raise LmloomError("the processes do not all see the same spec, data and run folder")
        stack.enter_context(advising_on_memory(resolved.train))
        stack.enter_context(seeded(resolved.seed, device))
        adapted = earlier.checkpoint(LATEST) if earlier and earlier.manifest().format > 1 else None
        model, replica = ready_model(resolved, corpus, base, data, world, device, console, adapted)
        del base
        stack.enter_context(replica.training())
        if earlier:
            model.flops_version = earlier.manifest().flops_version
        else:
            hold_frozen(model)

        # The length of the run
        if planning:
            console.say(in_words(fit_to_budget(replica, data, started, stack)))
            experiment = experiment_of(model.spec, corpus)
        else:
            stack.enter_context(training_passes(replica, data.steps(resolved.train)))
        options = kept_intervals(resolved.train, earlier) if earlier else model.spec.train
        model.spec = attrs.evolve(model.spec, train=data.with_intervals(options))
        steps = data.steps(options)
        get_batch = data.batches(steps)
        for line in data.train.notes(steps * data.rows):
            console.say(line)
        if not world.is_main:  # It has the same weights, but its own dropout.
            stack.enter_context(seeded(hash((resolved.seed, world.rank)) % 2**63, device))

        # The trainer and the run folder
        checkpointer = Follower(replica) if run else Checkpointer(replica)
        if run and world.is_main:
            metadata = RunMetadata.of(model, corpus.fingerprints(), experiment)
            if earlier:
                metadata = with_code_changes(metadata, earlier, changes)
            checkpointer = FolderCheckpointer(replica, run, metadata, model.history)
        step = Step(
            replica,
            Progress(model=model, steps=steps, history=model.history, folder=checkpointer.folder),
        )
        trainer = Trainer(step, data.validation, checkpointer, console)
        if run and world.is_main:
            stack.enter_context(run.locked())
            run.refuse_if_taken(replace=overwrite or resuming)  # Another may have come meanwhile.
        if earlier:
            earlier.checkpoint(LATEST).fill(model, spread=replica.spread)
            hold_frozen(model)
            trainer.load_state_dict(earlier.state(step.place), earlier.history())
        if earlier and not resuming:  # A branch has none of the earlier best weights.
            trainer.validations = ValidationHistory(options.patience)
        if planning:
            trainer.progress.seconds = time.perf_counter() - started
        checkpointer.start(resumed=resuming)
        folder = run.path if run else None
        replica.start(folder)
        trainer.fit(get_batch)
        trained = replica.finish(folder, lambda: blank_model(model.spec, model._fingerprints))
    assert isinstance(trained, Model)
    trained.history, trained.flops_version = model.history, model.flops_version
    return trained.eval()


def _trunk(trunk: RunFolder, run: RunFolder | None) -> RunFolder:
    """The run to branch from, if `run` can be a branch of it."""
    trunk.manifest()
    if not trunk.has(LATEST):
        raise LmloomError(f"{trunk.path} has no checkpoint to go on from. Use it as model.from.")
    if run and trunk.path.resolve().is_relative_to(run.path.resolve()):
        raise LmloomError(f"a branch needs a folder of its own, and not {run.path}")
    return trunk
