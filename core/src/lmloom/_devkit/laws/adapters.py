"""The laws of adapters."""

import attrs
import torch

from lmloom._api.building import build
from lmloom._devkit.laws.activations import ActivationBench
from lmloom._devkit.laws.causality import add_noise
from lmloom._devkit.laws.law import law, require_same
from lmloom._interfaces.network import Adapter


@attrs.define
class AdapterBench(ActivationBench):
    part: Adapter

    @law("a new module that is never called, and weights that it should have frozen")
    def gradients(self) -> None:
        """Every weight that it leaves trainable gets a gradient, and it is finite."""
        self.require_gradients()

    @law("weights that `apply` changes in place, and any that are neither parameters nor buffers")
    def reopens(self) -> None:
        """A model with it, built again from that model's weights, gives the same outputs."""
        model = self.model()
        again = build(self.spec(), weights=model.state_dict().__getitem__).eval()
        ids = self.ids(model)
        before, after = (each.log_probs(each.advance(ids)[0]) for each in (model, again))
        require_same("[row, time, symbol] of the log-probabilities", before, after)

    @law(
        "the scale of the change, and the names that `merged` gives",
        applies=lambda bench: type(bench.part).merged is not Adapter.merged,
    )
    def merges(self) -> None:
        """A model without it that has the `merged` weights gives the same outputs."""
        self.model().merged_weights()

    @law(
        "weights that still act in the block",
        applies=lambda bench: type(bench.part).disabled is not Adapter.disabled,
    )
    def switches_off(self) -> None:
        """While it is `disabled`, a model computes what it did before `apply`."""
        model = build(self.spec() | {"adapter": []}).eval()
        add_noise(model)
        ids, own = self.ids(model), set(model.parameters())
        before = model.advance(ids)[0]
        self.part.apply(model)
        for added in set(model.eval().parameters()) - own:
            added.data += 0.3 * torch.randn_like(added)
        if block := self.part.disabled(model):
            with block:
                require_same("[row, time, feature] while disabled", before, model.advance(ids)[0])
