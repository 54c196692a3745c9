"""Regularizers that change the training loss. None of them enters a held-out figure."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

import lmloom


@attrs.frozen
class WeightDecay(lmloom.Regularizer):
    """Adds strength * |w|^2 / 2 to the loss, for every matrix. Biases and gains are spared.

    An adaptive optimizer rescales this gradient with the rest. Decay that it does not rescale is
    the `weight_decay` option of adamw and muon.
    """

    strength: float = lmloom.option(1e-5, "The penalty's weight.", at_least=0)

    def weight_penalty(self, weights: Sequence[lmloom.Weight]) -> Tensor:
        squares = [w.parameter.square().sum() for w in weights if w.role != "vector"]
        return self.strength * torch.stack(squares).sum() / 2


@attrs.frozen
class LabelSmoothing(lmloom.Regularizer):
    """Moves `epsilon` of each target's mass evenly onto all classes, its own included."""

    epsilon: float = lmloom.option(0.1, "The mass that is moved.", at_least=0, at_most=1)

    def retarget(self, targets: Tensor, classes: int) -> Tensor:
        floor = self.epsilon / classes
        if targets.is_floating_point():
            return targets * (1 - self.epsilon) + floor
        spread = torch.full((len(targets), classes), floor, device=targets.device)
        return spread.scatter_(-1, targets[:, None], 1 - self.epsilon + floor)


@attrs.frozen
class Entropy(lmloom.Regularizer):
    """Subtracts strength * H(p) from the loss, which penalises peaked predictions."""

    strength: float = lmloom.option(0.1, "The penalty's weight.", at_least=0)

    def prediction_penalty(self, log_probs: Tensor) -> Tensor:
        finite = log_probs.masked_fill(log_probs.isneginf(), 0)  # 0 ln 0 is 0, with gradient 0
        return self.strength * (finite.exp() * finite).sum(-1)
