"""Optimizers that scale each weight's step by the size of its recent gradients."""

from collections.abc import Sequence

import attrs
import torch

import lmloom
from lmloom_optimizers.eager import eager


@attrs.frozen
class RMSprop(lmloom.Optimizer):
    """Divides the gradient by the root of its running mean square."""

    lr: float = lmloom.option(2e-3, "The learning rate.", above=0)
    alpha: float = lmloom.option(0.99, "How slowly the mean square moves.", at_least=0, below=1)
    eps: float = lmloom.option(1e-8, "Keeps the divisor from zero.", above=0)

    def build(self, weights: Sequence[lmloom.Weight]) -> Sequence[torch.optim.Optimizer]:
        return [eager(torch.optim.RMSprop)([w.parameter for w in weights], **attrs.asdict(self))]


@attrs.frozen
class Adam(lmloom.Optimizer):
    """Momentum joined with RMSprop, both corrected for their start at zero."""

    lr: float = lmloom.option(5e-3, "The learning rate.", above=0)
    betas: tuple[float, float] = lmloom.option(
        (0.9, 0.99), "How slowly the mean and the square of the gradient move.", at_least=0, below=1
    )
    eps: float = lmloom.option(1e-8, "Keeps the divisor from zero.", above=0)

    def build(self, weights: Sequence[lmloom.Weight]) -> Sequence[torch.optim.Optimizer]:
        parameters = [weight.parameter for weight in weights]
        return [eager(torch.optim.Adam)(parameters, **attrs.asdict(self), fused=True)]


@attrs.frozen
class AdamW(Adam):
    """Adam with decoupled weight decay, which spares biases and the gains of norms."""

    weight_decay: float = lmloom.option(0.1, "Shrinks matrices by lr times this.", at_least=0)
    embedding_scale: float = lmloom.option(1.0, "The embedding's rate over lr.", above=0)
    output_scale: float = lmloom.option(1.0, "That of the output matrix.", above=0)

    def build(self, weights: Sequence[lmloom.Weight]) -> Sequence[torch.optim.Optimizer]:
        scales = {"embedding": self.embedding_scale, "output": self.output_scale}
        matrices: dict[float, list[torch.Tensor]] = {1: []}
        for weight in weights:
            if weight.role != "vector":
                matrices.setdefault(scales.get(weight.role, 1), []).append(weight.parameter)
        groups = [{"params": alike, "lr": self.lr * scale} for scale, alike in matrices.items()]
        vectors = [weight.parameter for weight in weights if weight.role == "vector"]
        options = attrs.asdict(self, filter=lambda field, _: not field.name.endswith("_scale"))
        groups.append({"params": vectors, "weight_decay": 0.0})
        return [eager(torch.optim.AdamW)(groups, **options, fused=True)]
