"""Steps straight down the gradient."""

from collections.abc import Iterable, Sequence

import attrs
import torch

import lmloom
from lmloom_optimizers.eager import eager


@attrs.frozen
class SGD(lmloom.Optimizer):
    """One step for each batch: v = momentum * v + gradient, and w = w - lr * v."""

    lr: float = lmloom.option(0.2, "The learning rate.", above=0)
    momentum: float = lmloom.option(0.9, "0 gives plain descent.", at_least=0, below=1)

    def build(self, weights: Sequence[lmloom.Weight]) -> Sequence[torch.optim.Optimizer]:
        return [eager(torch.optim.SGD)([w.parameter for w in weights], **attrs.asdict(self))]


@attrs.frozen
class GD(SGD):
    """Gradient descent: one step for each pass over all of the training data.

    The gradient is accumulated `train.batch_size` rows at a time, but the ids of the whole corpus
    are held in memory.
    """

    full_batch = True

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.train.accumulate != 1:
            yield "each step already takes all of the data, so train.accumulate has no meaning"
