"""From a resolved spec to a model that is ready for its first step, and the length of its run."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._api.building import new_model, refuse_if_too_large, set_up
from lmloom._api.counting import counts_of
from lmloom._api.model import Model
from lmloom._api.planning import tokenised
from lmloom._api.sharded import sharded_model
from lmloom._config.budgets import on_machine
from lmloom._config.spec import Spec, TrainOptions, training_window
from lmloom._data.corpus import RunningText
from lmloom._data.datasets import DocumentDataset, ExampleDataset, StreamDataset
from lmloom._data.loaders import default_loader
from lmloom._data.mixing import Mixed
from lmloom._data.mixture import Mixture
from lmloom._data.packing import PackedDataset
from lmloom._data.splits import Split
from lmloom._data.tokens import Tokens
from lmloom._inference.examples import annotate, asks_objective
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.budget import Budget
from lmloom._interfaces.loader import Dataset
from lmloom._model.memory import refuse_if_batch_too_large
from lmloom._model.narrow import usable
from lmloom._model.narrowing import narrow
from lmloom._runtime.console import Console
from lmloom._runtime.devices import RNG_LOCK
from lmloom._runtime.distributed import World
from lmloom._training import rehearsal
from lmloom._training.acceleration import training_passes
from lmloom._training.checkpoints import Checkpoint
from lmloom._training.isolation import refuse_if_documents_mix
from lmloom._training.parallel import Parallel
from lmloom._training.validation import Validation


@attrs.frozen
class TrainingData:
    """The tokens of a run. Each step takes `rows` items of the `dataset`."""

    train: RunningText | ExampleDataset
    validation: Validation | None
    dataset: Dataset | Mixed
    rows: int
    counts: Mapping[str, Mapping[str, int]]
    """Those of each split, as `counts_of` gives them."""

    @classmethod
    def of(cls, spec: Spec, splits: Mapping[str, Split], console: Console) -> "TrainingData":
        train = tokenised(spec, splits, "train", console)
        held_out = "validation" in splits
        validation = (
            Validation(tokenised(spec, splits, "validation", console)) if held_out else None
        )
        dataset = as_dataset(train, spec)
        counts = {"train": counts_of(train, spec, "train")}
        if validation:
            counts["validation"] = counts_of(validation.data, spec, "validation")
        full_batch = spec.optimizer and spec.optimizer.full_batch
        rows = len(dataset) if full_batch else spec.train.rows
        return cls(train, validation, dataset, rows, counts)

    @property
    def held_out(self) -> int:
        return self.validation.size if self.validation else 0

    def steps(self, options: TrainOptions) -> int:
        return options.total_steps(len(self.dataset) / self.rows)

    def batches(self, spec: Spec, steps: int) -> Callable[[int], Batch]:
        loader = spec.loader or default_loader(spec)
        if isinstance(self.dataset, Mixed):
            return self.dataset.batches(loader, self.rows, steps, spec.seed)
        return loader.build(self.dataset, self.rows, steps, spec.seed)

    def sources(self, steps: int) -> dict[str, dict[str, float]]:
        """Of a mixture, each one's share, its tokens, and how often so many steps repeat it."""
        return self.dataset.plan(steps * self.rows) if isinstance(self.dataset, Mixed) else {}

    def with_intervals(self, options: TrainOptions) -> TrainOptions:
        """Unless told otherwise, validate and save five times, and at least every 1,000 steps.

        On a budget, validation has to be cheap as well.
        """
        every = min(math.ceil((steps := self.steps(options)) / 5), 1000)
        if options.budget:
            every = rehearsal.validation_interval(steps, self.step_tokens, self.held_out)
        every = options.eval_every or every
        return attrs.evolve(options, eval_every=every, save_every=options.save_every or every)

    @property
    def step_tokens(self) -> float:
        return self.rows * self.dataset.tokens / len(self.dataset)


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
    new = functools.partial(new_model, spec, splits, base, _counts(data.train, spec))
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


def set_up_with(data: TrainingData, model: Model, console: Console) -> None:
    set_up(model)
    if model.spec.data and model.spec.data.pack:
        refuse_if_documents_mix(model)
    held_out = data.validation and asks_objective(model) and data.validation.data
    for examples in (data.train, held_out):
        if isinstance(examples, ExampleDataset):
            with console.bar("annotating", len(examples.examples)) as on_progress:
                annotate(model, examples, on_progress)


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


def as_dataset(tokens: RunningText | ExampleDataset, spec: Spec) -> Dataset | Mixed:
    if isinstance(tokens, ExampleDataset):
        return tokens
    assert spec.data
    in_rows = PackedDataset if spec.data.pack else StreamDataset
    sizes, stream = (spec.targets_in(training_window(spec)), spec.tokenizer.bos), spec.data.stream

    def of(text: Tokens) -> Dataset:
        return in_rows(text, *sizes) if stream else DocumentDataset(text, spec)

    if isinstance(tokens, Tokens):
        return of(tokens)
    assert isinstance(spec.data, Mixture)
    return Mixed({name: of(each) for name, each in tokens.items()}, spec.data.shares)


def _counts(tokens: RunningText | ExampleDataset, spec: Spec) -> Tensor | None:
    """How often each class is a target, if the targets are classes."""
    if isinstance(tokens, dict):
        assert isinstance(spec.data, Mixture)
        shares, total = spec.data.shares, sum(map(len, tokens.values()))
        own = (t.frequencies(spec.classes) * shares[n] * total / len(t) for n, t in tokens.items())
        return torch.tensor(sum(own))
    found = tokens.records if isinstance(tokens, ExampleDataset) else tokens
    if spec.head.has_own_loss or found.totals["floats"]:
        return None
    return torch.tensor(found.frequencies(spec.classes))


def sources_in_words(sources: Mapping[str, Mapping[str, float]]) -> list[str]:
    return [
        f"Source {name}: {each['share']:.1%} of the tokens, which is {each['epochs']:.3g} "
        f"passes over its {each['tokens']:,}."
        for name, each in sources.items()
    ]


def in_words(plan: Mapping[str, Any]) -> str:
    flops = f", {plan['flops']:.3g} FLOPs" if plan["flops"] else ""
    text = (
        f"The plan for {plan['budget']}: {plan['steps']:,} steps, {plan['tokens']:,} tokens, "
        f"{plan['epochs']:.2g} passes over the data{flops}."
    ).replace("e+", "e")
    early = " It stops early, as more passes over so little data would not help."
    return text + early * bool(plan["limited_by_data"])
