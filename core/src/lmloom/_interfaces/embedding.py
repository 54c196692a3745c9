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

    def own_width(self, vocab_size: int) -> int | None:
        """The width that its vectors have by nature, or None if they take the encoder's."""
        return None

    def input_scale(self, width: int) -> float:
        """What multiplies its vectors on their way to the encoder. A tied matrix is not scaled."""
        return 1.0

    @abc.abstractmethod
    def build(self, blueprint: Blueprint) -> nn.Module:
        """A module whose `forward(ids)` turns [batch, time] into [batch, time, blueprint.width].

        For `model.tie` it needs a `weight` of [vocabulary, width], which may be a property.
        """
