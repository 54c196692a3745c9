"""The adapters that `model.init` and `model.freeze` stand for, and one that every model gets."""

import math
from collections.abc import Callable
from typing import Literal

import attrs
from torch import Tensor, nn

from lmloom._interfaces.adapter import Adapter
from lmloom._interfaces.part import option
from lmloom._model.linear import LARGE, Linear, linear
from lmloom._model.network import Network


@attrs.frozen
class Init(Adapter):
    """Draws every matrix by one scheme, in place of each part's own choice."""

    lasting = False

    scheme: Literal["normal", "uniform", "xavier", "kaiming", "orthogonal"] = option(
        "normal", "The distribution."
    )
    scale: float = option(0.02, 'Standard deviation of "normal" and "uniform".', above=0)

    def initialise(self, model: Network) -> None:
        bound = self.scale * math.sqrt(3)
        schemes: dict[str, Callable[[Tensor], Tensor]] = {
            "normal": lambda matrix: nn.init.normal_(matrix, std=self.scale),
            "uniform": lambda matrix: nn.init.uniform_(matrix, -bound, bound),
            "xavier": nn.init.xavier_uniform_,
            "kaiming": nn.init.kaiming_normal_,
            "orthogonal": nn.init.orthogonal_,
        }
        for parameter in model.parameters():
            if parameter.ndim > 1:
                schemes[self.scheme](parameter)


@attrs.frozen
class Freeze(Adapter):
    """Leaves the embedding and the encoder's lower layers untrained."""

    lasting = False

    layers: int | Literal["all"] = option(0, "So many layers, from the lowest.", at_least=0)

    def apply(self, model: Network) -> None:
        for module in (model.embedding, model.embedding_site, model.mask_embedding):
            if module is not None:
                module.requires_grad_(False)
        if self.layers == "all":
            model.encoder.requires_grad_(False)
        else:
            for parameter in model.spec.encoder.lower_weights(model.encoder, self.layers):
                parameter.requires_grad = False


@attrs.frozen
class FastLinear(Adapter):
    """Gives each large `nn.Linear` the processor's fastest product in inference.

    Every model gets it last, so any part gains with no change to its code or its weights' names.
    """

    lasting = False

    def apply(self, model: Network) -> None:
        model.head.linear = linear
        for module in model.modules():
            if type(module) is nn.Linear and module.in_features * module.out_features >= LARGE:
                module.__class__ = Linear
