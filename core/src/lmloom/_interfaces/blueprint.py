"""What a part is told when it builds its module."""

from collections.abc import Callable
from typing import Any, TypeVar

import attrs
from torch import Tensor, nn

from lmloom._interfaces.batch import Layout

T = TypeVar("T")


class Site(nn.ModuleList):
    """The regularizers' modules at one place, in the order of the spec."""

    def forward(self, activations: Tensor, layout: Layout) -> Tensor:
        for module in self:
            activations = module(activations, layout)
        return activations


@attrs.frozen(kw_only=True)
class Blueprint:
    """The sizes around a module: `width` is that of the vectors which it will receive.

    `site(name, width)` offers a place to the spec's regularizers. It returns a module to keep
    and to call as `site(activations, layout)`, on activations of [batch, time, width].

    Inside a stack, `layer` counts from 0. With `tied`, the embedding is the output matrix too.
    """

    width: int
    context: int
    vocab_size: int
    site: Callable[[str, int], nn.Module] = lambda name, width: Site()
    layer: int = 0
    tied: bool = False
    _built: dict[str, Any] = attrs.field(factory=dict, eq=False, repr=False, alias="_built")

    def shared(self, name: str, build: Callable[[], T]) -> T:
        """What `build` gave when this model first asked for `name`. So layers share a module."""
        if name not in self._built:
            self._built[name] = build()
        first: T = self._built[name]
        return first
