"""Dropout."""

import attrs
import torch
from torch import Tensor, nn

import lmloom


@attrs.frozen
class Dropout(lmloom.Regularizer):
    """In training, zeroes activations at random and scales the rest up to keep their mean."""

    rate: float = lmloom.option(0.1, "The share that is zeroed.", at_least=0, below=1)
    sites: tuple[str, ...] | None = lmloom.option(
        None, 'Where: "embedding", "output" or the encoder\'s own. By default at all of them.'
    )

    def build(self, site: str, width: int) -> nn.Module:
        return Drop(self.rate)


class Drop(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, layout: lmloom.Layout) -> Tensor:
        return torch.nn.functional.dropout(x, self.rate, self.training)
