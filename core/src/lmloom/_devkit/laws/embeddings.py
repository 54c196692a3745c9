"""The laws of embeddings."""

from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._api.model import Model
from lmloom._devkit.laws.activations import ActivationBench
from lmloom._devkit.laws.law import law, require_same
from lmloom._interfaces.encoder import Embedding
from lmloom._interfaces.part import Part
from lmloom._model.inputs import with_history


@attrs.define
class EmbeddingBench(ActivationBench):
    part: Embedding

    def placed(self, part: Part, spec: dict[str, Any]) -> dict[str, Any]:
        return spec | {"model": spec["model"] | {"embedding": part}}

    def inputs(self, model: Model) -> Tensor:
        """Ids as its module gets them."""
        ids, look_back = self.ids(model), self.part.look_back
        before = torch.full((len(ids), look_back), model.tokenizer.bos)
        return with_history(ids, before, None, model.tokenizer.bos) if look_back else ids

    @law("shifts along time. Declare `look_back`, and the core supplies the earlier ids")
    def stepping(self) -> None:
        """A token that comes alone, as in generation, gets the vector that it gets in one pass."""
        model = self.model()
        ids = self.inputs(model)
        alone = torch.cat([model.embedding(each) for each in ids.split(1, dim=1)], 1)
        require_same("[row, time, feature], a token at a time", model.embedding(ids), alone)

    @law("a module that is never called, and `detach`")
    def gradients(self) -> None:
        """Every parameter gets a gradient, and it is finite."""
        self.require_gradients()
