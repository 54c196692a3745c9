"""The torch optimizers of a model, and the gradients that they get."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._interfaces.regularizer import Regularizer, having
from lmloom._interfaces.state import tensors_in
from lmloom._runtime.shards import local, spread_like
from lmloom._training.parallel import Parallel


class Optimizers:
    """Those that the spec's optimizer builds, which between them hold each weight once."""

    def __init__(self, parallel: Parallel[Any]) -> None:
        self.parallel, model = parallel, parallel.model
        assert model.spec.optimizer  # A spec for training is refused without one.
        self.part = model.spec.optimizer
        self.weights = [
            attrs.evolve(each, parameter=parallel.for_optimizer(each.parameter))
            for each in model.weights()
        ]
        self.parameters = [weight.parameter for weight in self.weights]
        built = self.part.build(self.weights)
        self.optimizers = [built] if isinstance(built, torch.optim.Optimizer) else list(built)
        scales = {
            weight.parameter: math.prod(each.lr_scale(model, weight) for each in model.spec.adapter)
            for weight in self.weights
        }
        for optimizer in self.optimizers if set(scales.values()) != {1} else ():
            groups = optimizer.param_groups
            groups[:] = [part for group in groups for part in _split(group, scales)]
        self._buffers = [module._buffers for module in model.modules() if module._buffers]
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

    def state(self) -> list[Tensor]:
        """The tensors that a step may change: weights, buffers, and what the optimizers keep."""
        kept = (state for optimizer in self.optimizers for state in optimizer.state.values())
        found = [*self.parameters]
        for values in (*self._buffers, *kept):
            for value in values.values() if isinstance(values, dict) else [values]:
                found += [value] if isinstance(value, Tensor) else tensors_in(value)
        return found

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

    def gradient_norm(self) -> Tensor:
        return self.parallel.norm(self._gradients)

    def scale_gradients(self, scale: Tensor | float) -> None:
        if gradients := self._gradients:
            torch._foreach_mul_([*map(local, gradients)], scale)

    @property
    def _gradients(self) -> list[Tensor]:
        """Of a sparse one, the rows that it has."""
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        gradients = (p.grad for p in self.parameters if p.grad is not None)
        return [each.values() if each.is_sparse else each for each in gradients]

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

    def placed(self, keys: Sequence[Any], tensor: Tensor) -> Tensor:
        """The tensor at `keys` in a state dict, sharded as its weight is. A counter stays plain."""
        match keys:
            case which, "state", int(index), name, *_ if name != "step":
                groups = self.optimizers[which].param_groups
                weight = [p for group in groups for p in group["params"]][index]
                if tensor.ndim or not weight.ndim:
                    return spread_like(weight, tensor)
        return tensor

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)


def _split(group: dict[str, Any], scales: Mapping[Tensor, float]) -> Iterator[dict[str, Any]]:
    """A parameter group for each scale of the learning rate."""
    by_scale = collections.defaultdict(list)
    for index, parameter in enumerate(group["params"]):
        by_scale[scales.get(parameter, 1)].append(index)
    for scale, indices in by_scale.items() or [(1, [])]:
        lists = (key for key in ("params", "param_names") if key in group)
        own = {key: [group[key][index] for index in indices] for key in lists}
        yield group | own | {"lr": group["lr"] * scale}


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.copy_(value)
