"""Texts that are being continued, and the rows of the model's outputs that belong to each."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from lmloom._interfaces.batch import State, map_state, tensors_in

_CPU = torch.device("cpu")


@attrs.define(eq=False)
class Output:
    """What one call of the model leaves after its last token, with a row for each sequence."""

    state: State
    logits: Tensor
    hidden: Tensor
    is_shared: bool = False  # Others may start from it too, so a pass needs a copy of the state.

    @functools.cached_property
    def shapes(self) -> str:
        """The shapes of the state's rows. Outputs with equal ones can be stacked."""
        return repr(map_state(lambda tensor: (tensor.dtype, tensor.shape[1:]), self.state))  # type: ignore[arg-type, return-value]


class Ahead(NamedTuple):
    """A pass has read the drafted `ids` too. `logits` and `hidden` have a row before each.

    After the last of them, the sequence would be at `row` of `output`. Until then it uses that
    state only if the state `rewinds`, by having its position lowered.
    """

    ids: Sequence[int]
    logits: Tensor
    hidden: Tensor
    output: Output
    row: int
    rewinds: bool


@attrs.define(eq=False)
class TokenSequence:
    """A text that is being continued. `window` has its tokens, but for the first `skipped`.

    Row `row` of `output` has the state and the logits after the first `cached` of the window.
    `history` has the last of the skipped tokens, for an embedding that looks back at them.
    It has `overshot` if the state has read on beyond `cached`, and its position is yet to be set.
    """

    window: list[int]
    prompt_length: int  # counted from the text's start
    room: int = 0  # tokens that it may yet grow by, or 0 for a prompt
    skipped: int = 0
    cached: int = 0
    output: Output | None = None
    row: int = 0
    history: Sequence[int] = ()
    overshot: bool = False
    ahead: Ahead | None = None

    def then(self, symbol: int, room: int) -> Self:
        """A new sequence with one more token. That is unread, unless it was the next of a draft."""
        place = self.skipped, self.cached, self.output, self.row, self.history, self.overshot
        grown = type(self)([*self.window, symbol], self.prompt_length, room, *place)
        if (ahead := self.ahead) is None:
            return grown
        if ahead.rewinds:
            grown.cached = len(self.window)
        if ahead.ids[0] == symbol and len(ahead.ids) == 1:
            grown.mark_read(ahead.output, ahead.row)
        elif ahead.ids[0] == symbol:
            grown.ahead = Ahead(ahead.ids[1:], ahead.logits[1:], ahead.hidden[1:], *ahead[3:])
        return grown

    @property
    def unread(self) -> int:
        return len(self.window) - self.cached

    @property
    def is_ready(self) -> bool:
        """Whether the logits of its next token are known."""
        return self.ahead is not None or len(self.window) == self.cached

    @property
    def last(self) -> tuple[Tensor, Tensor]:
        """Those logits, and the hidden state that they come from."""
        if self.ahead:
            return self.ahead.logits[0], self.ahead.hidden[0]
        assert self.output
        return self.output.logits[self.row], self.output.hidden[self.row]

    @property
    def state(self) -> State:
        """The state of all the rows of its output."""
        return self.output and self.output.state

    @property
    def is_prompted(self) -> bool:
        """Whether it has a prompt. Running text, from BOS alone, has none, and so no prefix."""
        return self.prompt_length > 1

    @property
    def unread_prompt(self) -> int:
        return max(self.prompt_length - self.skipped - self.cached, 0)

    def slide(self, context: int, stride: int, history: int) -> None:
        """Move on a window that has outgrown the context. It then has to be read afresh."""
        moved = math.ceil((len(self.window) - context) / stride) * stride
        self.history = [*self.history, *self.window[:moved]][-history:] if history else ()
        self.window, self.skipped = self.window[moved:], self.skipped + moved
        self.cached, self.output, self.overshot = 0, None, False

    def follow(self, earlier: Self) -> None:
        """Take over the state of a sequence whose whole text this one starts with."""
        assert earlier.output
        earlier.output.is_shared = True
        self.window, self.skipped = self.window[earlier.skipped :], earlier.skipped
        self.cached, self.output, self.row = earlier.cached, earlier.output, earlier.row
        self.history = earlier.history

    def mark_read(self, output: Output, row: int) -> None:
        self.cached, self.output, self.row = len(self.window), output, row
        self.overshot = False


def whole_output(sequences: list[TokenSequence]) -> Output | None:
    """The output whose rows are just these sequences, in this order. It needs no gathering."""
    output = sequences[0].output
    for row, sequence in enumerate(sequences):
        if sequence.output is not output or sequence.row != row:
            return None
    return output if output and output.logits.shape[0] == len(sequences) else None


def by_output(sequences: list[TokenSequence]) -> dict[Output, list[int]]:
    """For each of their outputs, the places in `sequences` of those that it holds."""
    places: dict[Output, list[int]] = {}
    for place, sequence in enumerate(sequences):
        assert sequence.output
        places.setdefault(sequence.output, []).append(place)
    return places


def gather(sequences: list[TokenSequence], part: Callable[[Output], State]) -> State:
    """A copy of their rows of one `part` of their outputs, stacked in their order."""
    outputs = by_output(sequences)
    device = next(iter(outputs)).logits.device
    picks = [indices([sequences[i].row for i in places], device) for places in outputs.values()]
    joined = [i for places in outputs.values() for i in places]
    order = indices(joined, device).argsort() if len(picks) > 1 else None

    def join(*tensors: Tensor) -> Tensor:
        parts = [x[pick.to(x.device)] for x, pick in zip(tensors, picks, strict=True)]
        return parts[0] if order is None else torch.cat(parts)[order.to(parts[0].device)]

    return map_state(join, *map(part, outputs))


def copied(sequences: list[TokenSequence]) -> Output:
    """Their rows as an output of their own, which no later pass overwrites."""
    return Output(*gather(sequences, lambda output: (output.state, output.logits, output.hidden)))


def copy_rows(source: State, rows: list[int], target: State, slots: list[int]) -> None:
    """Copy rows of one state into slots of another, padded with zeros or cut on every axis."""

    @functools.cache
    def places(device: torch.device) -> tuple[Tensor | int, ...]:
        if len(rows) == 1:  # Indexing by a number gives a view, which is faster.
            return rows[0], slots[0]
        return indices([rows, slots], device).unbind()

    for new, old in zip(tensors_in(source), tensors_in(target), strict=True):
        origin, destination = places(old.device)
        if new.shape[1:] != old.shape[1:]:
            old[destination] = old.new_zeros(())
        corner = [*map(slice, map(min, new.shape[1:], old.shape[1:]))]
        old[destination, *corner] = new[origin, *corner]


def indices(values: list[int] | list[list[int]], device: torch.device) -> Tensor:
    """Send integers to a device. `torch.tensor` is slower, and waits for a GPU."""
    on_host = torch.from_numpy(np.array(values, np.int64))
    return on_host if device == _CPU else on_host.to(device, non_blocking=device.type == "cuda")
