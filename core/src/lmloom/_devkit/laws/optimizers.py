"""The laws of optimizers."""

import itertools

import attrs

from lmloom._devkit.laws.law import law, require
from lmloom._devkit.laws.models import ModelBench
from lmloom._interfaces.optimizer import Optimizer
from lmloom._interfaces.parallel import Replica
from lmloom._training.step import Step


@attrs.define
class OptimizerBench(ModelBench):
    part: Optimizer

    @law("the groups in `build`. Any role may be absent, and a gradient may be None")
    def covers(self) -> None:
        """It holds each parameter once, and moves each that has a gradient."""
        for tie, frozen in itertools.product((False, True), (None, "vector", "hidden")):
            model = self.model(model={"tie": tie})
            for weight in model.weights():
                weight.parameter.requires_grad_(weight.role != frozen)
            model.encoder.idle = type(model.output_matrix)(model.output_matrix.detach().clone())
            step = Step(Replica(model))  # It counts who holds what.
            before = {weight.name: weight.parameter.clone() for weight in model.weights()}
            for _ in range(3):
                step.update(self.batch(model))
            for weight in (each for each in model.weights() if each.name != "encoder.idle"):
                moved = not weight.parameter.equal(before[weight.name])
                require(moved, f'{weight.name}, of role "{weight.role}", is the same after 3 steps')

    @law("the sign of the step, the default rate, and whether `step` calls `backward` first")
    def descends(self) -> None:
        """After 30 steps on one batch, the loss of that batch is lower."""
        model = self.model()
        step, batch = Step(Replica(model)), self.batch(model)
        before = model(batch).mean.item()
        for _ in range(30):
            step.update(batch)
        with step.evaluating():
            after = model(batch).mean.item()
        require(after < before, f"it went from {before:.4g} to {after:.4g}")
