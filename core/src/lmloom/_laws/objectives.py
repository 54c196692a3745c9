"""The laws of objectives."""

from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._files.sources import Files
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.objective import Objective
from lmloom._interfaces.part import options_of
from lmloom._laws.law import law, require, require_same
from lmloom._laws.models import ModelBench
from lmloom._laws.stand_ins import ANIMALS, TEXT, Labelled, Tagged, stand_ins
from lmloom._model import Model
from lmloom._runs import build, train
from lmloom._spec.layers import combine, read_layers
from lmloom._spec.resolve import Draft


@attrs.define
class ObjectiveBench(ModelBench):
    part: Objective

    def surroundings(self) -> dict[str, Any]:
        """What it implies takes the place of a stand-in, or changes what options that has."""
        direction = "bidirectional" if self.part.masked else "causal"
        tables: dict[str, Any] = {"encoder": {"direction": direction}, "optimizer": {"lr": 0.02}}
        if reader := {"labels": Labelled, "tags": Tagged}.get(self.part.outputs[0]):
            files = dict.fromkeys(("train", "validation"), Files(texts=(TEXT,)))
            tables |= {"data": {"type": reader, **files}, "head": {"labels": ANIMALS}}
        return combine([tables, {k: v for k, v in self.part.implies.items() if k != "data"}])

    def spec(self, **tables: Any) -> dict[str, Any]:
        """Implied options would reach stand-ins that lack them, unless those come as objects."""
        spec = super().spec(**tables)
        for key in self.part.implies.keys() & stand_ins().keys():
            if isinstance(spec[key], dict) and (cls := Draft(read_layers(spec)).class_at(key)):
                known = {k: v for k, v in spec[key].items() if k in ("type", *options_of(cls))}
                spec[key] = Draft(read_layers({key: known})).read(cls, key)
        return spec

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
                [model(b).total for b in model.spec.objective.prepare(model, batch, 0.5)]
            )

        self.require_blindness_to_padding("the loss", totals)

    @law("the module from `build`, which `loss` must use, and any `detach`")
    def gradients(self) -> None:
        """Its loss gives every parameter a gradient, and it is finite."""
        self.require_gradients()

    @law("the sign of the loss, and whether each hidden state meets its own target")
    def learns(self) -> None:
        """In 100 steps on four short sentences, its held-out `criterion` improves by a tenth."""
        with self.scratch():
            before = self.part.criterion(build(self.spec()).evaluate())
            model = train(self.spec(train={"steps": 100, "eval_every": 100}), progress=False)
        after = self.part.criterion(model.summary["validation"])
        require(after < before - abs(before) / 10, f"it went from {before:.4g} to {after:.4g}")

    @law(
        "`measure` and `figures`",
        applies=lambda b: not b.part.masked and b.part.outputs[0] == "tokens",
    )
    def held_out(self) -> None:
        """The loss beside a perplexity is the plain cross-entropy, with no other term."""
        self.require_plain_held_out_loss(self.model())
