"""The laws of objectives, optimizers and loaders."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_devkit.figures import false_bound
from lmloom_devkit.laws import law, require, require_same
from lmloom_devkit.models import ModelBench, scratch
from lmloom_devkit.stand_ins import NEXT_TOKEN, Answered, Labelled, Lines, Tagged, data_of

_DATA = {
    "a stream": {},
    "documents": data_of(Lines, stream=False),
    "examples": data_of(Answered) | NEXT_TOKEN,
}
_STEPS = 12


class ObjectiveBench(ModelBench):
    part: lmloom.Objective

    def surroundings(self) -> dict[str, Any]:
        direction = "bidirectional" if self.part.masked else "causal"
        tables: dict[str, Any] = {"encoder": {"direction": direction}, "optimizer": {"lr": 0.02}}
        reader = {"labels": Labelled, "tags": Tagged}.get(self.part.outputs[0])
        return tables | data_of(reader) if reader else tables

    @law("a mean in place of a sum, and random draws in `loss`, which belong in `prepare`")
    def sums(self) -> None:
        """Once a batch is prepared, the totals and the counts of its rows add up to its own."""
        model = self.model().train()
        objective = model.spec.objective
        for module in model.children():
            module.eval()  # Dropout is no fault, be it its own or implied.
        for batch in objective.prepare(model, self.batch(model), 0.5):
            total, terms = objective.loss(model, batch)
            losses = [objective.loss(model, row) for row in batch.split(1)]
            totals, counts = zip(*losses, strict=True)
            require(sum(counts) == terms, f"the rows have {list(counts)} terms, the batch {terms}")
            story = "the batch's total, beside the sum over its rows"
            require_same(story, torch.stack(totals).sum(), total)

    @law("a division by the count, and positions that `batch.pick` would leave out")
    def empty(self) -> None:
        """A batch with nothing to score has a loss of 0, no terms and finite gradients."""
        model = self.model().train()
        batch = self.batch(model)
        batch = attrs.evolve(batch, scored=torch.zeros_like(batch.scored_mask))
        for prepared in model.spec.objective.prepare(model, batch, 0.5):
            total, terms = model.spec.objective.loss(model, prepared)
            require(total == 0 and terms == 0, f"its loss is {total:.4g}, with {terms} terms")
            if total.requires_grad:
                total.backward()
        for name, parameter in model.named_parameters():
            finite = parameter.grad is None or parameter.grad.isfinite().all()
            require(finite, f"the gradient of {name} is not finite")

    @law("targets that are shifted without `batch.scored_mask`")
    def padding(self) -> None:
        """What the padding holds changes nothing."""

        def totals(model: lmloom.Model, batch: lmloom.Batch) -> Tensor:
            return torch.stack([*model.training_losses(batch, 0.5)]) * batch.scored_mask.sum()

        self.require_blindness_to_padding("the loss", totals)

    @law("the module from `build`, which `loss` must use, and any `detach`")
    def gradients(self) -> None:
        """Its loss gives every parameter a gradient, and it is finite."""
        self.require_gradients()

    @law("the sign of the loss, and whether each hidden state meets its own target")
    def learns(self) -> None:
        """In 100 steps on four short sentences, its held-out `criterion` improves by a tenth."""
        self.require_learning()

    @law(
        "`measure` and `figures`",
        applies=lambda part: not (part.masked or part.upper_bound) and part.outputs[0] == "tokens",
    )
    def held_out(self) -> None:
        """The loss beside a perplexity is the plain cross-entropy, with no other term."""
        self.require_plain_held_out_loss(self.model())

    @law(
        "the weights of the terms in `measure`, and targets that the model can see",
        lambda part: part.upper_bound,
    )
    def upper_bound(self) -> None:
        """On random tokens, its held-out figures are no lower than their entropy."""
        for name, story in false_bound(self.model()).items():
            require(False, f"for {name}, {story}")


class OptimizerBench(ModelBench):
    part: lmloom.Optimizer

    @law("the groups in `build`. Any role may be absent, and a gradient may be None")
    def covers(self) -> None:
        """It holds each parameter once, and moves each that has a gradient."""
        for tie, frozen in itertools.product((False, True), (None, "vector", "hidden")):
            model = self.model(model={"tie": tie})
            for weight in model.weights():
                weight.parameter.requires_grad_(weight.role != frozen)
            model.encoder.idle = type(model.output_matrix)(model.output_matrix.detach().clone())
            before = {weight.name: weight.parameter.clone() for weight in model.weights()}
            with lmloom.testing.training(model) as step:  # It counts who holds what.
                for _ in range(3):
                    step(self.batch(model))
                for weight in model.weights():
                    moved = not weight.parameter.equal(before[weight.name])
                    story = f'{weight.name}, of role "{weight.role}", is the same after 3 steps'
                    require(moved or weight.name == "encoder.idle", story)

    @law("the sign of the step, the default rate, and whether `step` calls `backward` first")
    def descends(self) -> None:
        """After 30 steps on one batch, the loss of that batch is lower."""
        model = self.model()
        batch = self.batch(model)
        before = model(batch).mean.item()
        with lmloom.testing.training(model) as step:
            for _ in range(30):
                step(batch)
        after = model(batch).mean.item()
        require(after < before, f"it went from {before:.4g} to {after:.4g}")


class LoaderBench(ModelBench):
    part: lmloom.Loader

    def surroundings(self) -> dict[str, Any]:
        """The first kind of data that it takes."""
        plain = ModelBench(self.part)
        return next((data for data in _DATA.values() if not plain.refused(**data)), {})

    def _builders(self) -> Iterator[tuple[str, Callable[[int, int], Any], int]]:
        """For each kind of data that it takes, a way to build it, and the context."""
        plain = ModelBench(self.part)
        names = [name for name in _DATA if not plain.refused(**_DATA[name])]
        for name in names or _DATA:  # If it refuses all, the law says why.
            with scratch():
                spec = lmloom.build(plain.spec(**_DATA[name])).spec
                corpora, console = lmloom.get("corpus", "data:files")(), lmloom.Console(False)
                corpus = corpora.open(spec.data, console, training=True)
                yield name, corpus.training_set(spec).batches, spec.targets_in(spec.window)

    @law("the edges of an epoch, data with fewer items than a batch has rows, and `shape`")
    def rows(self) -> None:
        """Every step has as many items as it was asked for, or the `shape` that it declares."""
        for name, build, context in self._builders():
            for rows, step in itertools.product((1, 5, 40), range(_STEPS)):
                batch, place = build(rows, _STEPS)(step), f"of {name}, step {step}"
                items, length = self.part.shapes(rows, context, _STEPS)[step]
                found, width = len(batch.ids) // batch.group, batch.ids.shape[1]
                require(found == items, f"{place} has {found} items, not {items}")
                if self.part.varies and name == "a stream":
                    require(width == length, f"{place} has windows of {width}, not of {length}")

    @law("a counter or a generator that outlives a step. Seed one from `[seed, step]` instead")
    def repeatable(self) -> None:
        """A batch depends on the seed and the step, and not on which steps came before."""
        for name, build, _ in self._builders():
            batch_of = build(5, _STEPS)
            in_order = [batch_of(step).ids for step in range(_STEPS)]
            for step in reversed(range(_STEPS)):
                same = build(5, _STEPS)(step).ids.equal(in_order[step])
                require(same, f"of {name}, step {step} has other rows if it is asked for first")
