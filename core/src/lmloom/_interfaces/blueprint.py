"""What a part is told when it builds its module."""

from collections.abc import Callable

import attrs
from torch import Tensor, nn

from lmloom._interfaces.batch import Layout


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
    """

    width: int
    context: int
    vocab_size: int
    site: Callable[[str, int], nn.Module] = lambda name, width: Site()
