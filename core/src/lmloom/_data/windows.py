"""Windows over token sequences, and their padding into batches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from lmloom._interfaces.batch import Batch
from lmloom._interfaces.state import Carry

_POOL = 2048  # windows sorted by length at once


class Ids(Protocol):
    """An array of ids, or something that reads a slice of them from disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> NDArray[Any]: ...


class Passage(NamedTuple):
    """Tokens to predict after a BOS. The first `given` of them are context and are not scored.

    The first `prefix` inputs, BOS among them, are a prompt that an encoder may read both ways.
    `first` is a token that stands in place of the BOS.
    """

    tokens: Ids
    given: int = 0
    prefix: int = 0
    first: int | None = None


class Window(NamedTuple):
    """Predicts `tokens[start:stop]` of passage `owner`, and scores those from `scored_from`."""

    tokens: Ids
    start: int
    stop: int
    scored_from: int = 0
    owner: int = 0
    prefix: int = 0
    first: int | None = None

    @property
    def length(self) -> int:
        return self.stop - self.start


def collate(windows: Sequence[Window], bos: int) -> Batch:
    """Each row starts with the token before its window. Padding is known by position, not by id."""
    longest = max(window.length for window in windows)
    rows = np.full((len(windows), longest + 1), bos, np.int64)
    for row, (tokens, start, stop, *_, first) in zip(rows, windows, strict=True):
        if first is not None:
            row[0] = first
        row[int(start == 0) : stop - start + 1] = tokens[max(start - 1, 0) : stop]
    position = torch.arange(longest)
    real = position < torch.tensor([[window.length] for window in windows])
    scored = real & (position >= torch.tensor([[w.scored_from - w.start] for w in windows]))
    prefix = torch.tensor([max(window.prefix - window.start, 0) for window in windows])
    return attrs.evolve(
        Batch.from_ids(torch.from_numpy(rows)),
        real=None if real.all() else real,
        scored=None if scored.all() else scored,
        prefix=prefix if any(window.prefix for window in windows) else None,
        extras={
            "owner": torch.tensor([window.owner for window in windows]),
            "start": torch.tensor([window.start for window in windows]),
        },
    )


@attrs.frozen(kw_only=True)
class SlidingWindows:
    """A way through passages that scores each token once.

    Windows of `context` tokens begin every `stride`. With `carry`, they do not overlap and each
    takes up the state that the one before has left.
    """

    context: int
    stride: int
    carry: bool
    bos: int
    batch_tokens: int

    def batches(self, passages: Iterable[Passage]) -> Iterator[Batch]:
        """Each batch must be encoded before the next is asked for."""
        windows = itertools.chain.from_iterable(map(self._windows, passages, itertools.count()))
        state = None
        while pool := list(itertools.islice(windows, _POOL)):
            yield from self._packed([window for window in pool if not self._chained(window)])
            for window in filter(self._chained, pool):
                carry = Carry(state if window.start else None)
                yield attrs.evolve(collate([window], self.bos), carry=carry)
                state = carry.after

    def _windows(self, passage: Passage, owner: int) -> Iterator[Window]:
        tokens, given, prefix, first = passage
        start = done = 0
        while done < len(tokens):
            stop = min(start + self.context, len(tokens))
            if stop > given or self.carry:
                yield Window(tokens, start, stop, max(done, given), owner, prefix, first)
            start, done = start + self.stride, stop

    def _chained(self, window: Window) -> bool:
        return self.carry and len(window.tokens) > self.context

    def _packed(self, windows: list[Window]) -> Iterator[Batch]:
        windows.sort(key=lambda window: -window.length)
        while windows:
            rows = max(self.batch_tokens // windows[0].length, 1)
            yield collate(windows[:rows], self.bos)
            windows = windows[rows:]
