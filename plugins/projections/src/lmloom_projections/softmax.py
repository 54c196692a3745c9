"""Softmax."""

import attrs
from torch import Tensor

import lmloom


@attrs.frozen
class Softmax(lmloom.Projection):
    """exp(x / temperature), normalised.

    This temperature is part of the model, in training and evaluation too. The one that sharpens
    a sample belongs to the decoder, where 0 means the likeliest token.
    """

    temperature: float = lmloom.option(1.0, "Divides the logits.", above=0)

    def log_probs(self, logits: Tensor) -> Tensor:
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)
