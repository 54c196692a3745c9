"""Dropout, of activations and of weights."""

from collections.abc import Mapping, Sequence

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
    across_time: bool = lmloom.option(False, "Keep one mask for all positions of a window.")

    def build(self, site: str, width: int) -> nn.Module:
        return Drop(self.rate, self.across_time)

    def bound(self, module: nn.Module, norm: float) -> float:
        return norm


class Drop(nn.Module):
    def __init__(self, rate: float, across_time: bool) -> None:
        super().__init__()
        self.rate, self.across_time = rate, across_time

    def forward(self, x: Tensor, layout: lmloom.Layout) -> Tensor:
        if not self.training or not self.rate:
            return x
        if not (x.is_cpu or self.across_time):
            return F.dropout(x, self.rate)  # one fused kernel
        return x * _mask(x[:, :1] if self.across_time else x, self.rate)


@attrs.frozen
class WeightDrop(lmloom.Regularizer):
    """In training, drops entries of the encoder's matrices, with one mask for a whole batch.

    Where there are hidden-to-hidden matrices it drops those alone, as AWD-LSTM does. In any other
    encoder it drops every hidden matrix.
    """

    rate: float = lmloom.option(0.2, "The share that is zeroed.", at_least=0, below=1)

    def perturb(self, weights: Sequence[lmloom.Weight]) -> Mapping[str, Tensor]:
        matrices = [weight for weight in weights if weight.role == "hidden"]
        chosen = [weight for weight in matrices if "weight_hh" in weight.name] or matrices
        return {w.name: w.parameter * _mask(w.parameter, self.rate) for w in chosen}


def _mask(x: Tensor, rate: float) -> Tensor:
    """Zero or the scale for each element of `x`.

    On the CPU it takes 16 of numpy's random bits, as torch draws far more slowly. Their seed comes
    from torch's generator, so seeding and resuming work as they do for torch's own.
    """
    if not x.is_cpu:
        return F.dropout(torch.ones_like(x), rate)
    if torch.compiler.is_compiling():  # It would turn numpy's calls into torch's.
        mask: Tensor = torch.compiler.disable(_mask)(x, rate)
        return mask
    dropped = min(round(rate * 2**16), 2**16 - 1)
    words = np.random.PCG64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1)
    kept = words.view(np.uint16)[: x.numel()] >= dropped
    return torch.from_numpy(kept * np.float32(2**16 / (2**16 - dropped))).view(x.shape).to(x.dtype)
