"""Dropout."""

import attrs
import numpy as np
import torch
import torch.nn.functional as F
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
        if not self.training or not self.rate:
            return x
        return x * _mask(x, self.rate) if x.is_cpu else F.dropout(x, self.rate)


def _mask(x: Tensor, rate: float) -> Tensor:
    """Zero or the scale for each element, from 16 random bits. torch draws far more slowly.

    The seed comes from torch's generator, so seeding and resuming work as they do for torch's own.
    """
    dropped = min(round(rate * 2**16), 2**16 - 1)
    words = np.random.PCG64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1)
    kept = words.view(np.uint16)[: x.numel()] >= dropped
    return torch.from_numpy(kept * np.float32(2**16 / (2**16 - dropped))).view(x.shape).to(x.dtype)
