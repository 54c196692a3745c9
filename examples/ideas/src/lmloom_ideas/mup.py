import attrs
from lmloom_transformer import DotProduct
from torch import nn

import lmloom


@attrs.frozen
class MuP(lmloom.Adapter):
    """muP for Adam: a learning rate tuned at one width suits the others (Yang et al., 2022)."""

    base_width: int = lmloom.option(64, "The width at which the rate was tuned.", at_least=1)

    def initialise(self, model: lmloom.Network) -> None:
        if model.spec.model.tie:
            raise lmloom.LmloomError("mup needs model.tie = false")
        nn.init.zeros_(model.output_matrix)

    def apply(self, model: lmloom.Network) -> None:
        for attention in (each for each in model.modules() if isinstance(each, DotProduct)):
            attention.scale = 32**0.5 / attention.heads.width  # the usual one for heads of 32

    def lr_scale(self, model: lmloom.Network, weight: lmloom.Weight) -> float:
        grows = weight.role in ("hidden", "output")
        return self.base_width / model.spec.encoder.width if grows else 1
