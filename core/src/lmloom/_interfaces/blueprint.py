"""What a part is told when it builds its module."""

from collections.abc import Callable

import attrs
from torch import nn


@attrs.frozen(kw_only=True)
class Blueprint:
    """The sizes around a module: `width` is that of the vectors which it will receive.

    `site(name, width)` offers a place to the spec's regularizers. It returns a module to keep
    and to call as `site(activations, layout)`, on activations of [batch, time, width].
    """

    width: int
    context: int
    vocab_size: int
    site: Callable[[str, int], nn.Module]
