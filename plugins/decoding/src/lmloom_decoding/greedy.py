"""Greedy decoding."""

import attrs
import torch
from torch import Tensor

import lmloom


@attrs.frozen
class Greedy(lmloom.Decoder):
    """Always the likeliest token, and the lowest id of several that tie."""

    def choose(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        return log_probs.argmax(-1)
