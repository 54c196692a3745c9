"""Five places to discourage overfitting: activations, logits, targets, predictions and weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from lmloom._interfaces.optimizer import Weight
from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._config.spec import Spec

_METHODS = ("build", "retarget", "logit_penalty", "prediction_penalty", "weight_penalty", "perturb")


class Regularizer(Part):
    """Override any of the methods. All but `build` act in training only."""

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
    return [r for r in regularizers if r.overrides(method)]
