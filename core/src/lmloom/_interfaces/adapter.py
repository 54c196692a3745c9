"""Changes to a model that has been built."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from lmloom._interfaces.optimizer import Weight
from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._config.spec import Spec
    from lmloom._model.network import Network


class Adapter(Part):
    """Changes a model in place. Override `initialise`, `apply` or `lr_scale`."""

    kind = "adapter"

    lasting: ClassVar[bool] = True
    """Whether it changes what the model computes, so `model.from` inherits and `export` merges it.

    Any weights that are frozen beside it are written to a run once, and not in each checkpoint.
    """

    lr_factor: ClassVar[float] = 1
    """How many times the usual rate of fine-tuning suits it. Presets multiply their own by it."""

    def initialise(self, model: Network) -> None:
        """Draw the fresh weights in another way. Those of `model.from` then replace them."""

    def apply(self, model: Network) -> None:
        """Wrap, replace or freeze modules, after the weights of `model.from` have arrived.

        It is called on opening a run too, before the run's weights are read. So it has to make
        the same modules whatever the weights hold.
        """

    def lr_scale(self, model: Network, weight: Weight) -> float:
        """What to multiply the learning rate of one weight by, under any optimizer."""
        return 1.0

    def disabled(self, model: Network) -> AbstractContextManager[None] | None:
        """A block in which the model computes what it did before `apply`, however it has learned.

        With one, an objective that needs the starting model does not build a second.
        """
        return None

    def merged(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor] | None:
        """The state dict of a model that computes the same without it, if there is one.

        The result is used only if it gives the outputs of the model at hand.
        """
        return None

    def conflicts(self, spec: Spec) -> Iterable[str]:
        methods = ("initialise", "apply", "lr_scale")
        if all(getattr(type(self), name) is getattr(Adapter, name) for name in methods):
            yield f"{type(self).__name__} would do nothing. Override apply, initialise or lr_scale."
