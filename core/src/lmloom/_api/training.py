"""`lmloom.train`: prepares the data, the model and the run folder for the Trainer."""

import contextlib
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._api.building import new_model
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
from lmloom._interfaces.loader import Dataset
from lmloom._model.memory import advising_on_memory
from lmloom._runtime.console import Console
from lmloom._runtime.devices import GENERATORS, default_modes, pick_device, seeded
from lmloom._runtime.distributed import World
from lmloom._training.compile import training_passes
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
    world, raw = World.from_environment(), RawSpec(read_layers(spec, overrides, variant))
    console, run = Console(progress and world.is_main), None if out is None else RunFolder(out)
    resumed = run if run and resume and run.has(LATEST) else None
    written, replace = run if world.is_main else None, overwrite or bool(resumed)
    if written:
        written.refuse_if_taken(replace=replace)

    # The spec and the data
    resolved, splits, base = (*resolve_resumed(raw, resumed), None) if resumed else resolve_new(raw)
    experiment = experiment_of(resolved, splits)
    tokens = tokenised(resolved, splits, "train", console)
    held_out = (
        tokenised(resolved, splits, "validation", console) if "validation" in splits else None
    )
    dataset = as_dataset(tokens, resolved)
    rows = (
        len(dataset)
        if resolved.optimizer and resolved.optimizer.full_batch
        else resolved.train.rows
    )
    steps = resolved.train.total_steps(len(dataset) / rows)
    options = kept_intervals(resolved.train, resumed) if resumed else resolved.train
    resolved = attrs.evolve(resolved, train=_with_intervals(options, steps))
    loader = resolved.loader or default_loader(
        stream=dataset.stream, recurrent=resolved.encoder.recurrent
    )

    with contextlib.ExitStack() as stack:
        # The model
        device = stack.enter_context(world.initialized(pick_device(options.device)))
        if len(set(world.all_gather((experiment, resolved.seed, bool(resumed))))) > 1:
            raise LmloomError("the processes do not all see the same spec, data and run folder")
        stack.enter_context(advising_on_memory(options))
        stack.enter_context(seeded(resolved.seed, device))
        with GENERATORS:
            model = new_model(resolved, splits, base, _counts(tokens, resolved)).to(device)
        del base
        resolved.objective.set_up(model)
        for examples in (tokens, held_out if asks_objective(model) else None):
            if isinstance(examples, ExampleDataset):
                with console.bar("annotating", len(examples.examples)) as on_progress:
                    annotate(model, examples, on_progress)
        stack.enter_context(training_passes(model, steps))
        if not world.is_main:  # It has the same weights, but its own dropout.
            stack.enter_context(seeded(hash((resolved.seed, world.rank)) % 2**63, device))

        # The run
        checkpointer = None
        if written:
            metadata = RunMetadata.of(model, fingerprints(splits), experiment)
            checkpointer = FolderCheckpointer(written, metadata, model.history)
        trainer = Trainer(model, steps, checkpointer=checkpointer, console=console, world=world)
        trainer.progress.history = model.history
        batch_of = loader.build(dataset, rows, steps, resolved.seed)
        if written:
            stack.enter_context(written.locked())
            written.refuse_if_taken(replace=replace)  # Another may have come meanwhile.
        if resumed:
            (checkpoint := resumed.checkpoint(LATEST)).fill(model)
            trainer.load_state_dict(checkpoint.state(), resumed.history())
        if checkpointer:
            checkpointer.start(resumed=bool(resumed))
        trainer.fit(batch_of, None if held_out is None else Validation(held_out))
    return model


def as_dataset(tokens: TokenFile | ExampleDataset, spec: Spec) -> Dataset:
    if isinstance(tokens, ExampleDataset):
        return tokens
    kind = StreamDataset if spec.data and spec.data.stream else DocumentDataset
    return kind(tokens, spec.targets_in(spec.model.context), spec.tokenizer.bos)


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
