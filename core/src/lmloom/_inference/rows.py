"""A text that is being continued, and where the model left its state."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np
import torch
from torch import Tensor

from lmloom._interfaces.state import State, map_state

_CPU = torch.device("cpu")


@attrs.define(eq=False)
class Pass:
    """What one call of the model left, with a row for each text. `kept` may be needed again."""

    state: State
    logits: Tensor
    kept: bool = False

    @functools.cached_property
    def outline(self) -> str:
        """States with the same one can be stacked."""
        return repr(map_state(lambda tensor: (tensor.dtype, tensor.shape[1:]), self.state))  # type: ignore[arg-type, return-value]


@attrs.define(eq=False)
class Row:
    """`window` has its tokens, but for the first `skipped`. The state stands for `encoded` of them.

    That state, and the logits after it, are row `index` of `source`.
    """

    window: list[int]
    prompt: int  # tokens, counted from the text's start
    room: int = 0  # tokens that it may yet grow by, or 0 for a prompt
    skipped: int = 0
    encoded: int = 0
    source: Pass | None = None
    index: int = 0

    def then(self, symbol: int, room: int) -> Self:
        window, state = [*self.window, symbol], (self.encoded, self.source, self.index)
        return type(self)(window, self.prompt, room, self.skipped, *state)

    @property
    def unread(self) -> int:
        return len(self.window) - self.encoded

    @property
    def state(self) -> State:
        """That of all the rows of its source."""
        return self.source and self.source.state

    @property
    def prefix(self) -> int | None:
        """How many of the unread tokens are a prompt. Running text, from BOS alone, has none."""
        return max(self.prompt - self.skipped - self.encoded, 0) if self.prompt > 1 else None

    def slide(self, context: int, stride: int) -> None:
        """A window that outgrows the context moves on, and has to be read afresh."""
        if (excess := len(self.window) - context) > 0:
            moved = math.ceil(excess / stride) * stride
            self.window, self.skipped = self.window[moved:], self.skipped + moved
            self.encoded, self.source = 0, None

    def follow(self, earlier: Self) -> None:
        """Take over the state of a row whose whole text this one starts with."""
        assert earlier.source
        earlier.source.kept = True
        self.window, self.skipped = self.window[earlier.skipped :], earlier.skipped
        self.encoded, self.source, self.index = earlier.encoded, earlier.source, earlier.index

    def settle(self, source: Pass, index: int) -> None:
        self.encoded, self.source, self.index = len(self.window), source, index


class Starts(weakref.WeakValueDictionary[tuple[int, ...], Row]):
    """Equal prompts get the same row while any of them needs it, and so are read once."""

    def of(self, prompt: list[int], *, recurrent: bool) -> Row:
        return self.setdefault(tuple(prompt), Row(prompt, 0 if recurrent else len(prompt)))


def by_source(rows: Sequence[Row]) -> dict[Pass, list[int]]:
    """The places in `rows` of those that each pass has read."""
    places: dict[Pass, list[int]] = {}
    for place, row in enumerate(rows):
        assert row.source
        places.setdefault(row.source, []).append(place)
    return places


def indices(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """`torch.tensor` takes several times as long, and waits for a GPU to finish its work."""
    on_host = torch.from_numpy(np.array(values, np.int64))
    return on_host if device == _CPU else on_host.to(device, non_blocking=device.type == "cuda")
