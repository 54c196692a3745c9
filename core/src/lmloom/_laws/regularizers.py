"""The laws of regularizers."""

from typing import Any

import attrs

from lmloom._interfaces.regularizer import Regularizer
from lmloom._laws.activations import ActivationBench
from lmloom._laws.law import law, require_same
from lmloom._training.update import Meter, Updater


@attrs.define
class RegularizerBench(ActivationBench):
    part: Regularizer

    def surroundings(self) -> dict[str, Any]:
        own = {"hidden", *(self.part.sites or ())} - {"embedding", "output"}
        return {"encoder": {"sites": sorted(own)}}

    @law("in-place changes to the weights in `perturb` or `weight_penalty`")
    def held_out(self) -> None:
        """No penalty enters a held-out figure, and it acts on weights by their gradient alone."""
        model, untouched = self.model(), self.model()
        assert model.spec.optimizer
        Updater(model.train(), model.spec.optimizer).backward(self.batch(model), Meter())
        for before, after in zip(untouched.weights(), model.weights(), strict=True):
            story = f"{after.name} after a training pass with no update"
            require_same(story, before.parameter, after.parameter, 0)
        self.require_plain_held_out_loss(model.eval())
