"""The laws of adapters."""

import attrs

from lmloom._api.building import build
from lmloom._devkit.laws.activations import ActivationBench
from lmloom._devkit.laws.law import law, require_same
from lmloom._interfaces.adapter import Adapter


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
