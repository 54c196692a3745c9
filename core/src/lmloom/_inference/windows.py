"""How far back a model looks, and the windows in which it reads a long text.

A recurrent model sees everything before a token. Any other sees a window of `context` tokens.
When a text outgrows it, scoring and generation both move the window on by half its length.
An embedding that looks further back than the context gets the `history` of each window too.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import torch

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch, Carry
from lmloom._interfaces.corpus import Ids
from lmloom._interfaces.network import Network
from lmloom._model.network import inference

_POOL = 2048  # windows sorted by length at once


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

    def before(self, count: int, bos: int) -> np.ndarray:
        """So many ids before its first input. Those from before the passage are BOS."""
        ids, end = np.full(count, bos, np.int64), max(self.start - 1, 0)
        known = min(end, count)
        ids[count - known :] = self.tokens[end - known : end]
        if self.first is not None and 0 < self.start <= count:
            ids[-self.start] = self.first
        return ids


def collate(windows: Sequence[Window], bos: int, history: int = 0) -> Batch:
    """Pad windows into a batch, in which each row starts with the token before its window."""
    longest = max(window.length for window in windows)
    rows = np.full((len(windows), longest + 1), bos, np.int64)
    for row, (tokens, start, stop, *_, first) in zip(rows, windows, strict=True):
        if first is not None:
            row[0] = first
        if start == 0:
            row[1 : stop + 1] = tokens[:stop]
        else:
            row[: stop - start + 1] = tokens[start - 1 : stop]
    position = torch.arange(longest)
    real = position < torch.tensor([[window.length] for window in windows])
    scored = real & (position >= torch.tensor([[w.scored_from - w.start] for w in windows]))
    prefix = torch.tensor([max(window.prefix - window.start, 0) for window in windows])
    extras = {
        "owner": torch.tensor([window.owner for window in windows]),
        "start": torch.tensor([window.start for window in windows]),
    }
    if history and extras["start"].any():
        extras["history"] = torch.from_numpy(np.stack([w.before(history, bos) for w in windows]))
    return attrs.evolve(
        Batch.from_ids(torch.from_numpy(rows)),
        real=None if real.all() else real,
        scored=None if scored.all() else scored,
        prefix=prefix if any(window.prefix for window in windows) else None,
        extras=extras,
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
    history: int = 0

    def batches(self, passages: Iterable[Passage]) -> Iterator[Batch]:
        """Yield the batches of some passages. Encode each before asking for the next."""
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
            yield collate(windows[:rows], self.bos, self.history)
            windows = windows[rows:]


def refuse_if_labelled(model: Network) -> None:
    if model.spec.head.judges:
        raise LmloomError(
            f"this model predicts {model.spec.head.outputs}, not text. Use `predict`."
        )


@contextlib.contextmanager
def generating(model: Network) -> Iterator[None]:
    """A block like `inference`, whose tensors can still be changed in place afterwards."""
    with torch.inference_mode(False), inference(model):
        yield


def batch_tokens(model: Network) -> int:
    """The tokens of one pass: on a CPU, few enough that temporaries reuse their memory."""
    on_cpu = min(2**19 // model.spec.encoder.width + 1, 2048)
    return on_cpu if model.device.type == "cpu" else 32_768


def half_window(model: Network) -> int:
    return max(model.spec.model.context // 2, 1)


def sliding_windows(
    model: Network, stride: int | None = None, context: int | None = None
) -> SlidingWindows:
    """The windows in which a model reads text: by default its whole reach, with no overlap."""
    trained, size, bos = model.spec.model.context, batch_tokens(model), model.tokenizer.bos
    for name, value in (("stride", stride), ("context", context)):
        if value is not None and value < 1:
            raise LmloomError(f"the {name} must be at least 1, got {value}")
    if model.spec.encoder.recurrent and context is None:
        return SlidingWindows(context=size, stride=size, carry=True, bos=bos, batch_tokens=size)
    context = context or trained
    if context > trained and not (model.spec.encoder.recurrent or model.spec.encoder.extrapolates):
        raise LmloomError(
            f"a context of {context} is longer than this model's {trained} tokens, and its "
            "encoder does not extrapolate, as one with rotary or ALiBi positions would"
        )
    context = model.spec.targets_in(context)
    if (stride or 1) > context:
        raise LmloomError(f"a stride of {stride or 1} would skip tokens: a window scores {context}")
    return SlidingWindows(
        context=context,
        stride=stride or context,
        carry=False,
        bos=bos,
        batch_tokens=size,
        history=model.spec.history,
    )
