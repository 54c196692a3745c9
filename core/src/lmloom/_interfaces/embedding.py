"""Ids to vectors."""

import abc

from torch import nn

from lmloom._interfaces.blueprint import Blueprint
from lmloom._interfaces.part import Part


class Embedding(Part):
    """Gives each token its input vector. Implement `build`."""

    kind = "embedding"

    look_back: int = 0
    """Above 0, the module gets each id after so many before it: [batch, time, look_back + 1].

    Those from before the text are BOS. The core remembers them from one pass to the next.
    """

    @abc.abstractmethod
    def build(self, blueprint: Blueprint) -> nn.Module:
        """A module whose `forward(ids)` turns [batch, time] into [batch, time, blueprint.width].

        For `model.tie` it needs a `weight` of [vocabulary, width], which may be a property.
        """
