"""The data of a run as the trainer takes it, and what a model needs of it before training."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from lmloom._api.building import set_up
from lmloom._api.model import Model
from lmloom._inference.evaluation import annotate, asks_objective
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.corpus import Corpus, TrainingSet
from lmloom._interfaces.spec import Spec, TrainOptions
from lmloom._runtime.console import Console
from lmloom._training import rehearsal
from lmloom._training.trainer import Validation


@attrs.frozen
class TrainingData:
    """The training set of a run, of which each step takes `rows` items."""

    train: TrainingSet
    rows: int

    @classmethod
    def of(cls, spec: Spec, corpus: Corpus) -> "TrainingData":
        train = corpus.training_set(spec)
        full_batch = spec.optimizer and spec.optimizer.full_batch
        return cls(train, train.items if full_batch else spec.train.rows)

    @property
    def validation(self) -> Validation | None:
        return Validation(self.train.validation) if self.train.validation else None

    @property
    def held_out(self) -> int:
        """The number of targets in the validation data."""
        return self.validation.size if self.validation else 0

    @property
    def step_tokens(self) -> float:
        return self.rows * self.train.tokens / self.train.items

    def steps(self, options: TrainOptions) -> int:
        return options.total_steps(self.train.items / self.rows)

    def batches(self, steps: int) -> Callable[[int], Batch]:
        return self.train.batches(self.rows, steps)

    def with_intervals(self, options: TrainOptions) -> TrainOptions:
        """Unless told otherwise, validate and save five times, and at least every 1,000 steps.

        On a budget, validation has to be cheap as well.
        """
        steps = self.steps(options)
        every = min(math.ceil(steps / 5), 1000)
        if options.budget:
            every = rehearsal.validation_interval(steps, self.step_tokens, self.held_out)
        every = options.eval_every or every
        return attrs.evolve(options, eval_every=every, save_every=options.save_every or every)


def set_up_with(data: TrainingData, model: Model, console: Console) -> None:
    """Set a model up for training, and have its objective annotate the examples."""
    set_up(model)
    held_out = data.train.validation.values() if asks_objective(model) else ()
    for source in (data.train.examples, *held_out):
        if source and source.examples:
            with console.bar("annotating", len(source.examples)) as on_progress:
                annotate(model, source, on_progress)


def in_words(plan: Mapping[str, Any]) -> str:
    flops = f", {plan['flops']:.3g} FLOPs" if plan["flops"] else ""
    text = (
        f"The plan for {plan['budget']}: {plan['steps']:,} steps, {plan['tokens']:,} tokens, "
        f"{plan['epochs']:.2g} passes over the data{flops}."
    ).replace("e+", "e")
    if plan["limited_by_data"]:
        return f"{text} It stops early, as more passes over so little data would not help."
    return text
