"""Greedy decoding."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

import lmloom


@attrs.frozen
class Greedy(lmloom.Decoder):
    """Always the likeliest token, and the lowest id of several that tie."""

    def choose(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        return log_probs.argmax(-1)

    def choose_separately(self, log_probs: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        if type(self).choose is not Greedy.choose:
            return super().choose_separately(log_probs, generators)
        return log_probs.argmax(-1)
