"""`lmloom.cost`: what a model takes to train and to use, module by module."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lmloom._api.building import new_model, refuse_if_too_large, set_up
from lmloom._api.loading import load
from lmloom._api.migrations import read_spec
from lmloom._api.model import Model
from lmloom._api.planning import resolve_new
from lmloom._api.preparation import ready_model
from lmloom._api.setting_up import TrainingData, set_up_with
from lmloom._config.layers import SpecSource
from lmloom._config.spec import training_window
from lmloom._data.corpus import find_splits
from lmloom._errors import LmloomError
from lmloom._flops.counter import OPTIMIZER, active_counter, uncountable
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.example import ExampleData
from lmloom._interfaces.model_source import ModelName
from lmloom._interfaces.state import tensors_in
from lmloom._model.memory import advising_on_memory
from lmloom._model.network import inference
from lmloom._model.separable import OnRead
from lmloom._runtime.console import Console
from lmloom._runtime.devices import RNG_LOCK, default_modes, pick_device, seeded
from lmloom._runtime.distributed import SINGLE_PROCESS
from lmloom._training import rehearsal
from lmloom._training.acceleration import training_passes
from lmloom._training.parallel import Parallel

MOST_CONTEXT = 32_768

_USUAL_CONTEXT = 1024  # at most, for a model that has no data
_MOST_STEPS, _ENOUGH_FLOPS = 12, 2e11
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
        spec = opened.spec
        if data and (context is None or isinstance(spec.data, ExampleData)):
            batches, share = rehearsal.scattered(data.batches(spec, rehearsal.STEPS)), 1.0
            context = context or training_window(spec)
        else:
            context = context or min(training_window(spec), _USUAL_CONTEXT)
            batches, share = _random_rows(opened, context), 1 / spec.train.rows
        if context > spec.model.context and not (
            spec.encoder.recurrent or spec.encoder.extrapolates
        ):
            raise LmloomError(
                f"this model cannot read {context:,} tokens: its context is {spec.model.context:,}"
            )
        with advising_on_memory(spec.train), training_passes(opened, _MOST_STEPS):
            flops, declared, trained = _count(opened, batches)
            cache_bytes, used = _use(opened, batches(0), context)

    flops[OPTIMIZER] *= share  # One row has stood for a whole batch.
    apart = trained - used | set(opened.objective.parameters() if opened.objective else ())
    rows = _rows(opened, flops, apart)
    keys = ("parameters", "training_parameters", "flops_per_token")
    return {key: sum(row[key] for row in rows) for key in keys} | {
        "declared_flops_per_token": declared,
        "context": context,
        "cache_bytes": cache_bytes,
        "modules": rows,
    }


def _opened(source: SpecSource) -> tuple[Model, TrainingData | None]:
    """A model that is ready to train. One from a source is as fine-tuning would start it."""
    if isinstance(source, Mapping) or os.path.isfile(source):
        return _of_spec(source)
    if ModelName.parse(source).parts[0] or not (model := load(source)).spec.optimizer:
        return _of_spec({"model": {"from": os.fspath(source)}})
    try:
        splits = find_splits(model.spec.data) if model.spec.data else {}
    except LmloomError as error:
        if isinstance(model.spec.data, ExampleData):
            raise LmloomError(f"the cost of {source} depends on its examples: {error}") from None
        splits = {}  # Random tokens can stand in for a text that has gone.
    if not splits:
        set_up(model)
        return model, None
    set_up_with(data := TrainingData.of(model.spec, splits, _QUIET), model, _QUIET)
    return model, data


def _of_spec(source: SpecSource) -> tuple[Model, TrainingData | None]:
    spec, splits, base = resolve_new(read_spec(source), training=False)
    if not spec.optimizer:
        raise LmloomError("the cost of training depends on the optimizer, and the spec has none")
    with seeded(spec.seed, device := pick_device(spec.train.device)):
        if splits:
            data = TrainingData.of(spec, splits, _QUIET)
            return ready_model(spec, splits, base, data, SINGLE_PROCESS, device, _QUIET).model, data
        refuse_if_too_large(spec)
        set_up(model := new_model(spec, splits, base).to(device))
        return model, None


def _random_rows(model: Model, context: int) -> Callable[[int], Batch]:
    def batch(step: int) -> Batch:
        generator = torch.Generator().manual_seed(step)
        row = Batch.from_ids(
            torch.randint(model.tokenizer.size, (1, context + 1), generator=generator)
        )
        if not model.spec.head.judges:
            return row
        first = torch.arange(context)[None] == 0
        return attrs.evolve(row, targets=torch.zeros_like(row.ids), scored=first)

    return batch


def _count(
    model: Model, batches: Callable[[int], Batch]
) -> tuple[dict[str, float], float, set[Tensor]]:
    """For each token, the FLOPs by place and those declared. Then the weights with gradients."""
    steps, trained = list[tuple[int, float, dict[str, float]]](), set[Tensor]()
    with rehearsal.trying_out(Parallel(model)) as trainer, _charging_modules(model):
        while len(steps) < _MOST_STEPS and (trainer.progress.flops or 0) < _ENOUGH_FLOPS:
            tokens = int(batches(len(steps)).real_mask.sum())
            counter = trainer.take_step(batches, count=True)
            if trainer.flops.unknown or not counter:
                raise uncountable(str(trainer.flops.unknown))
            steps.append((tokens, counter.declared, counter.totals()))
            trained.update(p for p in model.parameters() if p.grad is not None)
    steps = steps[rehearsal.WARM_UP :] or steps[-1:]
    tokens, flops = sum(step[0] for step in steps), collections.defaultdict[str, float](float)
    for _, _, totals in steps:
        for place, total in totals.items():
            flops[place or "head"] += total
    for place in flops:
        flops[place] /= tokens
    return flops, sum(step[1] for step in steps) / tokens, trained


@contextlib.contextmanager
def _charging_modules(model: Model) -> Iterator[None]:
    """Work goes to the module that does it, and that of any other model to the objective."""
    names = {module: name for name, module in model.named_modules()}

    def enter(module: nn.Module, _: object) -> None:
        if counter := active_counter():
            counter.places.append(names.get(module, counter.places[-1] or "objective"))

    def leave(*_: object) -> None:
        if counter := active_counter():
            counter.places.pop()

    with (
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave, always_call=True),
    ):
        yield


def _use(model: Model, batch: Batch, context: int) -> tuple[int | None, set[Tensor]]:
    """The bytes of a row's state, if the model writes text, and the weights that it reads."""
    used, batch = set[Tensor](), attrs.evolve(batch, carry=None).to(model.device)
    with inference(model), OnRead(lambda read: used.update(_parameters(read))):
        model.logits(batch.pick(model.encode(batch))[:1])
    if model.spec.objective.masked or model.spec.head.judges:
        return None, used | set(model.mask_embedding.parameters() if model.mask_embedding else ())
    with inference(model):
        _, state = model.advance(_random_rows(model, context)(0).ids.to(model.device))
    return sum(tensor.nbytes for tensor in tensors_in(state)), used


def _parameters(tensors: list[Tensor]) -> Iterator[Tensor]:
    return (tensor for tensor in tensors if isinstance(tensor, nn.Parameter))


def _rows(model: Model, flops: Mapping[str, float], apart: set[Tensor]) -> list[dict[str, Any]]:
    """A weight that modules share is listed under the first."""
    sizes = collections.Counter[tuple[str, bool]]()
    for name, parameter in model.named_parameters():
        sizes[name.rpartition(".")[0], parameter in apart] += parameter.numel()
    names = dict.fromkeys([*(name for name, _ in model.named_modules()), *flops, OPTIMIZER])
    return [
        {
            "name": "optimizer" if name == OPTIMIZER else name,
            "parameters": sizes[name, False],
            "training_parameters": sizes[name, True],
            "flops_per_token": flops.get(name, 0.0),
        }
        for name in sorted(names, key=OPTIMIZER.__eq__)
        if sizes[name, False] or sizes[name, True] or flops.get(name) or name == OPTIMIZER
    ]
