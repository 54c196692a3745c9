"""`lmloom.train`: prepares the data, the model and the run folder for the Trainer."""

import contextlib
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._api.building import new_model, set_up
from lmloom._api.model import Model, PathLike
from lmloom._api.planning import experiment_of, resolve_new, tokenised
from lmloom._api.resuming import kept_intervals, resolve_resumed
from lmloom._api.run_folder import LATEST, FolderCheckpointer, RunFolder, RunMetadata
from lmloom._config.layers import SpecSource, read_layers
from lmloom._config.resolve import RawSpec
from lmloom._config.spec import Spec, TrainOptions
from lmloom._data.datasets import DocumentDataset, ExampleDataset, StreamDataset
from lmloom._data.loaders import default_loader
from lmloom._data.splits import fingerprints
from lmloom._data.tokens import TokenFile
from lmloom._errors import LmloomError
from lmloom._inference.examples import annotate, asks_objective
from lmloom._interfaces.callback import Progress
from lmloom._interfaces.loader import Dataset
from lmloom._model.memory import advising_on_memory
from lmloom._runtime.console import Console
from lmloom._runtime.devices import RNG_LOCK, default_modes, pick_device, seeded
from lmloom._runtime.distributed import World
from lmloom._training.acceleration import training_passes
from lmloom._training.checkpoints import Checkpointer
from lmloom._training.trainer import Trainer
from lmloom._training.validation import Validation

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
    progress: bool = True,
) -> Model:
    """Train a spec, a file or a dict, and return the model at its best checkpoint.

    `out` is the run folder; without one nothing is saved. `overrides` are like `--set`:
    `{"train.steps": 500}`. So is `variant`, on top of those, but a part whose type it changes keeps
    its sizes, as in a sweep. `resume` continues the run in `out`, or starts it if there is none.
    """
    if resume and (overwrite or out is None):
        raise LmloomError("resuming needs the run's folder, and cannot go with overwriting it")
    world = World.from_environment()
    console = Console(progress and world.is_main)
    raw = RawSpec(read_layers(spec, overrides, variant))
    run = None if out is None else RunFolder(out)
    resuming = bool(run and resume and run.has(LATEST))
    if run and world.is_main:
        run.refuse_if_taken(replace=overwrite or resuming)

    # The spec and the data
    if run and resuming:
        (resolved, splits), base = resolve_resumed(raw, run), None
    else:
        resolved, splits, base = resolve_new(raw)
    experiment = experiment_of(resolved, splits)
    train_data, validation_data = (
        tokenised(resolved, splits, name, console) if name in splits else None
        for name in ("train", "validation")
    )
    assert train_data is not None
    dataset = as_dataset(train_data, resolved)
    full_batch = resolved.optimizer and resolved.optimizer.full_batch
    batch_size = len(dataset) if full_batch else resolved.train.rows
    steps = resolved.train.total_steps(len(dataset) / batch_size)
    options = kept_intervals(resolved.train, run) if run and resuming else resolved.train
    resolved = attrs.evolve(resolved, train=_with_intervals(options, steps))
    recurrent = resolved.encoder.recurrent
    loader = resolved.loader or default_loader(stream=dataset.stream, recurrent=recurrent)
    get_batch = loader.build(dataset, batch_size, steps, resolved.seed)

    with contextlib.ExitStack() as stack:
        # The model
        device = stack.enter_context(world.initialized(pick_device(options.device)))
        if len(set(world.all_gather((experiment, resolved.seed, resuming)))) > 1:
            raise LmloomError("the processes do not all see the same spec, data and run folder")
        stack.enter_context(advising_on_memory(options))
        stack.enter_context(seeded(resolved.seed, device))
        with RNG_LOCK:
            model = new_model(resolved, splits, base, _counts(train_data, resolved)).to(device)
        del base
        set_up(model)
        for examples in (train_data, validation_data if asks_objective(model) else None):
            if isinstance(examples, ExampleDataset):
                with console.bar("annotating", len(examples.examples)) as on_progress:
                    annotate(model, examples, on_progress)
        stack.enter_context(training_passes(model, steps))
        if not world.is_main:  # It has the same weights, but its own dropout.
            stack.enter_context(seeded(hash((resolved.seed, world.rank)) % 2**63, device))

        # The trainer and the run folder
        checkpointer = Checkpointer()
        if run and world.is_main:
            metadata = RunMetadata.of(model, fingerprints(splits), experiment)
            checkpointer = FolderCheckpointer(run, metadata, model.history)
        trainer = Trainer(
            model,
            Progress(model=model, steps=steps, history=model.history, folder=checkpointer.folder),
            validation=None if validation_data is None else Validation(validation_data),
            checkpointer=checkpointer,
            console=console,
            world=world,
        )
        if run and world.is_main:
            stack.enter_context(run.locked())
            run.refuse_if_taken(replace=overwrite or resuming)  # Another may have come meanwhile.
        if run and resuming:
            (checkpoint := run.checkpoint(LATEST)).fill(model)
            trainer.load_state_dict(checkpoint.state(), run.history())
        checkpointer.start(resumed=resuming)
        trainer.fit(get_batch)
    return model


def as_dataset(tokens: TokenFile | ExampleDataset, spec: Spec) -> Dataset:
    if isinstance(tokens, ExampleDataset):
        return tokens
    kind = StreamDataset if spec.data and spec.data.stream else DocumentDataset
    return kind(tokens, spec.targets_in(spec.window), spec.tokenizer.bos)


def _counts(tokens: TokenFile | ExampleDataset, spec: Spec) -> Tensor | None:
    """How often each class is a target, if the targets are classes."""
    if isinstance(tokens, TokenFile):
        return torch.tensor(tokens.frequencies)
    if spec.head.has_own_loss or (targets := tokens.targets).is_floating_point():
        return None
    return targets[targets >= 0].bincount(minlength=spec.classes)


def _with_intervals(options: TrainOptions, steps: int) -> TrainOptions:
    """Unless told otherwise, validate and save five times, and at least every 1,000 steps."""
    eval_every = options.eval_every or min(math.ceil(steps / 5), 1000)
    return attrs.evolve(options, eval_every=eval_every, save_every=options.save_every or eval_every)
