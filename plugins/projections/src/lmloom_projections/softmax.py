"""Softmax."""

import math
from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

import lmloom


@attrs.frozen
class Softmax(lmloom.Projection):
    """exp(x / temperature), normalised. At 0, all on the largest logit, or the first of a tie.

    This temperature is part of the model, in training and evaluation too. The one that sharpens
    a sample belongs to the decoder.
    """

    temperature: float = lmloom.option(1.0, "Divides the logits.", at_least=0)

    def log_probs(self, logits: Tensor) -> Tensor:
        if self.temperature == 0:
            return torch.full_like(logits, -math.inf).scatter(-1, logits.argmax(-1, True), 0)
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    @property
    def is_softmax(self) -> bool:
        return self.temperature == 1 and type(self).log_probs is Softmax.log_probs

    def log_odds_bound(self, gaps: Tensor) -> Tensor:
        return gaps / self.temperature

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if self.temperature == 0:
            yield "at temperature 0 there is no gradient. Give it to `generate` instead."
