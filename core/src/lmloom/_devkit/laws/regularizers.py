"""The laws of regularizers."""

from typing import Any

import attrs
import torch

from lmloom._devkit.laws.activations import ActivationBench
from lmloom._devkit.laws.law import law, require, require_same
from lmloom._interfaces.batch import Layout
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.regularizer import Regularizer
from lmloom._training.step import Step


@attrs.define
class RegularizerBench(ActivationBench):
    part: Regularizer

    def surroundings(self) -> dict[str, Any]:
        own = {"hidden", *(self.part.sites or ())} - {"embedding", "output"}
        return {"encoder": {"sites": sorted(own)}}

    def with_prompts(self) -> dict[str, Any]:
        own = "encoder" in self.part.law_spec()
        return {} if own else {"encoder": {"direction": "prefix"}, "data": None}

    @law("`bound`, and what the module does in evaluation")
    def bound(self) -> None:
        """No output is longer than the `bound` that it claims."""
        module = self.part.build((self.part.sites or ["output"])[0], 8)
        if module is None:
            return
        for inputs in (scale * torch.randn(8, 4, 8) for scale in (0.01, 1, 1000)):
            before, after = (
                x.norm(dim=-1).max() for x in (inputs, module.eval()(inputs, Layout()))
            )
            bound = self.part.bound(module, float(before))
            story = f"inputs up to a norm of {before:.4g} give one of {after:.4g}"
            require(after <= bound * (1 + 1e-4), f"{story}, and the bound is {bound:.4g}")

    @law("in-place changes to the weights in `perturb` or `weight_penalty`")
    def held_out(self) -> None:
        """No penalty enters a held-out figure, and it acts on weights by their gradient alone."""
        model, untouched = self.model(), self.model()
        Step(Replica(model.train())).compute_gradients(self.batch(model))
        for before, after in zip(untouched.weights(), model.weights(), strict=True):
            story = f"{after.name} after a training pass with no update"
            require_same(story, before.parameter, after.parameter, 0)
        self.require_plain_held_out_loss(model.eval())
