"""From a resolved spec to a model that is ready for its first step, and the length of its run."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._api.building import set_up
from lmloom._api.counting import counts_of
from lmloom._api.model import Model
from lmloom._api.planning import tokenised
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
from lmloom._interfaces.loader import Dataset
from lmloom._runtime.console import Console
from lmloom._training import rehearsal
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


def set_up_with(data: TrainingData, model: Model, console: Console) -> None:
    set_up(model)
    held_out = data.validation and asks_objective(model) and data.validation.data
    for examples in (data.train, held_out):
        if isinstance(examples, ExampleDataset):
            with console.bar("annotating", len(examples.examples)) as on_progress:
                annotate(model, examples, on_progress)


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


def target_counts(tokens: RunningText | ExampleDataset, spec: Spec) -> Tensor | None:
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
