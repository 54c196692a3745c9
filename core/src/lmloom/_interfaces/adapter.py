"""Changes to a model that has been built."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from lmloom._interfaces.optimizer import Weight
from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._config.spec import Spec
    from lmloom._model.network import Network


class Adapter(Part):
    """Changes a model's modules or weights in place. Override any of its three methods."""

    kind = "adapter"

    lasting: ClassVar[bool] = True
    """It changes what the model computes. So `model.from` inherits it, and `export` refuses it."""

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

    def conflicts(self, spec: Spec) -> Iterable[str]:
        methods = ("initialise", "apply", "lr_scale")
        if all(getattr(type(self), name) is getattr(Adapter, name) for name in methods):
            yield f"{type(self).__name__} would do nothing. Override apply, initialise or lr_scale."
