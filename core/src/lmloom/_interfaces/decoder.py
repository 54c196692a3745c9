"""Distributions to tokens."""

import abc

import torch
from torch import Tensor

from lmloom._interfaces.part import Part


class Decoder(Part):
    """Chooses the tokens of generated text. Implement `choose`."""

    kind = "decoder"

    @abc.abstractmethod
    def choose(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        """An id for each row of `log_probs`, [rows, vocabulary]. Draw from `generator` alone."""
