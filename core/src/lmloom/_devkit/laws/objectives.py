"""The laws of objectives."""

from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._api.model import Model
from lmloom._devkit.laws.law import law, require, require_same
from lmloom._devkit.laws.models import ModelBench
from lmloom._devkit.laws.stand_ins import ANIMALS, Labelled, Tagged, data_of
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.objective import Objective


@attrs.define
class ObjectiveBench(ModelBench):
    part: Objective

    def surroundings(self) -> dict[str, Any]:
        direction = "bidirectional" if self.part.masked else "causal"
        tables: dict[str, Any] = {"encoder": {"direction": direction}, "optimizer": {"lr": 0.02}}
        if reader := {"labels": Labelled, "tags": Tagged}.get(self.part.outputs[0]):
            tables |= data_of(reader) | {"head": {"labels": ANIMALS}}
        return tables

    @law("a mean in place of a sum, and random draws in `loss`, which belong in `prepare`")
    def sums(self) -> None:
        """Once a batch is prepared, the totals and the counts of its rows add up to its own."""
        model = self.model().train()
        objective = model.spec.objective
        for module in model.children():
            module.eval()  # Dropout is no fault, be it its own or implied.
        for batch in objective.prepare(model, self.batch(model), 0.5):
            total, terms = objective.loss(model, batch)
            totals, counts = zip(
                *(objective.loss(model, row) for row in batch.split(1)), strict=True
            )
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

        def totals(model: Model, batch: Batch) -> Tensor:
            return torch.stack(
                [
                    model(b, _prepared=True).total
                    for b in model.spec.objective.prepare(model, batch, 0.5)
                ]
            )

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
        applies=lambda b: not b.part.masked and b.part.outputs[0] == "tokens",
    )
    def held_out(self) -> None:
        """The loss beside a perplexity is the plain cross-entropy, with no other term."""
        self.require_plain_held_out_loss(self.model())
