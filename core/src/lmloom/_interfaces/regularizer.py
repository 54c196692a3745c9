"""Terms beside the objective's loss: those of regularizers, and those that modules `report`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from lmloom._interfaces.optimizer import Weight
from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._interfaces.spec import Spec


_METHODS = ("build", "retarget", "logit_penalty", "prediction_penalty", "weight_penalty", "perturb")


class Regularizer(Part):
    """Discourages overfitting. Override any methods: all but `build` act in training only."""

    kind = "regularizer"

    sites: tuple[str, ...] | None = None
    """The names of the sites at which to `build`, or None for all that the model offers."""

    def build(self, site: str, width: int) -> nn.Module | None:
        """A module for one site, whose `forward(activations, layout)` keeps their shape.

        Every model has the sites "embedding" and "output", and encoders add their own.
        """
        return None

    def bound(self, module: nn.Module, norm: float) -> float:
        """The longest output that `module` can give in evaluation, for inputs up to `norm`."""
        return math.inf

    def retarget(self, targets: Tensor, classes: int) -> Tensor:
        """Other targets to train towards. Both are ids, [rows], or distributions over `classes`."""
        return targets

    def logit_penalty(self, logits: Tensor) -> Tensor:
        """A term to add to the loss of each row of `logits`."""
        raise NotImplementedError

    def prediction_penalty(self, log_probs: Tensor) -> Tensor:
        """A term to add to the loss of each row of the projection's `log_probs`."""
        raise NotImplementedError

    def weight_penalty(self, weights: Sequence[Weight]) -> Tensor:
        """A term to add to the mean loss, once for each update."""
        raise NotImplementedError

    def perturb(self, weights: Sequence[Weight]) -> Mapping[str, Tensor]:
        """Tensors to use for one pass in place of some of the encoder's `weights`, by name."""
        raise NotImplementedError

    def overrides(self, method: str) -> bool:
        """Whether it has its own method of that name."""
        return getattr(type(self), method) is not getattr(Regularizer, method)

    def conflicts(self, spec: Spec) -> Iterable[str]:
        if not any(map(self.overrides, _METHODS)):
            yield f"{type(self).__name__} would do nothing. Override one of {', '.join(_METHODS)}."


def having(method: str, regularizers: Sequence[Regularizer]) -> list[Regularizer]:
    """The regularizers that override `method`. A run pays for no penalty that it does not use."""
    return [regularizer for regularizer in regularizers if regularizer.overrides(method)]


class Report(NamedTuple):
    name: str
    value: Tensor
    weight: float


class _Listener(NamedTuple):
    reports: list[Report]
    in_any_mode: bool


_listener: ContextVar[_Listener | None] = ContextVar("listener", default=None)


def report(name: str, value: Tensor | float, *, weight: float = 0.0) -> None:
    """Log a scalar. From a `forward` it is a mean over the batch, and with `weight` a penalty.

    A penalty adds `weight * value` to the mean training loss, and never to a held-out figure.
    A pass without gradients, such as a teacher's, reports nothing.
    """
    if (listener := _listener.get()) and (listener.in_any_mode or torch.is_grad_enabled()):
        listener.reports.append(Report(name, torch.as_tensor(value), weight))


@contextlib.contextmanager
def collecting(*, pass_on: float | None = 0.0, in_any_mode: bool = False) -> Iterator[list[Report]]:
    """Collect the reports made in a block. Outer blocks hear them too, unless `pass_on` is None.

    `pass_on` scales their weights. With `in_any_mode`, reports without gradients count too.
    """
    reports: list[Report] = []
    token = _listener.set(_Listener(reports, in_any_mode))
    try:
        yield reports
    finally:
        _listener.reset(token)
    if pass_on is not None:
        for name, value, weight in reports:
            report(name, value, weight=weight * pass_on)


def penalised(total: Tensor, reports: list[Report], terms: int) -> Tensor:
    """A summed loss of so many terms, with the penalties among `reports`."""
    return sum((weight * value * terms for _, value, weight in reports if weight), total)
