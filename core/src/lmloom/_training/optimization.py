"""The torch optimizers of a model, and the gradients that they get."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lmloom._errors import LmloomError
from lmloom._interfaces.regularizer import Regularizer, having
from lmloom._model.network import Network


class Optimizers:
    """Those that the spec's optimizer builds, which between them hold each weight once."""

    def __init__(self, model: Network) -> None:
        assert model.spec.optimizer  # A spec for training is refused without one.
        self.part, self.weights = model.spec.optimizer, model.weights()
        self.parameters = [weight.parameter for weight in self.weights]
        built = self.part.build(self.weights)
        self.optimizers = [built] if isinstance(built, torch.optim.Optimizer) else list(built)
        self.base_rates = [group["lr"] for group in self.groups]
        held = collections.Counter(p for group in self.groups for p in group["params"])
        for weight in self.weights:
            if (count := held[weight.parameter]) != 1:
                raise LmloomError(f"{self.part} must hold {weight.name} once, not {count} times")

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def learning_rate(self) -> Any:
        return self.groups[0]["lr"]

    def scale_learning_rates(self, factor: float) -> None:
        for group, rate in zip(self.groups, self.base_rates, strict=True):
            group["lr"] = rate * factor

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def add_weight_penalties(self, regularizers: Sequence[Regularizer], scale: float) -> None:
        """To gradients that are yet to be multiplied by `scale`, and unseen by DDP."""
        for regularizer in having("weight_penalty", regularizers):
            penalty = regularizer.weight_penalty(self.weights) / scale
            gradients = torch.autograd.grad(penalty, self.parameters, allow_unused=True)
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                if gradient is not None:
                    parameter.grad = gradient + (0 if parameter.grad is None else parameter.grad)

    def scale_and_clip_gradients(self, scale: float, clip: float) -> None:
        """Multiply by `scale` and then limit the norm to `clip`, in one pass."""
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        if gradients and clip:
            norm = scale * nn.utils.get_total_norm(gradients)
            torch._foreach_mul_(gradients, scale * (clip / (norm + 1e-6)).clamp(max=1))
        elif gradients:
            torch._foreach_mul_(gradients, scale)

    def step(self, backward: Callable[[], Tensor]) -> None:
        self.part.step(self.optimizers, backward)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model holds the weights that the optimizer wants kept, and then its own again."""
        kept = self.part.kept_weights(self.optimizers)
        training = {parameter: parameter.detach().clone() for parameter in kept}
        try:
            _assign(kept)
            yield
        finally:
            _assign(training)

    def state_dict(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.copy_(value)
