"""Tokenised running text, as items for a loader and as batches to evaluate."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from numpy.typing import ArrayLike

import lmloom
from lmloom_data.fitting import Limit
from lmloom_data.tokens import Ids, Tokens

# Scoring and generation start from BOS, which a stream of long documents hardly ever shows.
# So BOS replaces the first input of some windows, until one window in this many has one.
_BOS_PERIOD = 16
_READ_AT_ONCE = 2**20  # tokens


class TokenisedText(lmloom.Tokenised):
    """Running text. When it is held out it is scored whole, unless its documents are prompts."""

    def __init__(self, spec: lmloom.Spec, text: Tokens) -> None:
        self.spec, self.text, self.tokens, self.counts = spec, text, len(text), {}
        self._prompts = None
        data = spec.data
        if data and not data.stream and _are_prompts(spec):
            self._prompts = _document_rows(text, spec)
            self.counts = self._prompts.lost

    def totals(self) -> dict[str, int]:
        totals, unknown = dict(self.text.totals), self.spec.tokenizer.unknown
        if unknown is not None:
            totals["unknown_tokens"] = int(self.text.frequencies(unknown + 1)[unknown])
        return totals

    def batches(
        self, windows: Callable[[Iterable[Any]], Iterable[lmloom.Batch]], size: int
    ) -> Iterable[lmloom.Batch]:
        data = self.spec.data
        if data is None or (data.stream and not data.pack):
            return windows([self.text])
        spans: Iterable[tuple[int, int]] = itertools.pairwise(self.text.edges())
        if self._prompts:
            spans = zip(self._prompts.starts, self._prompts.stops, strict=True)
        return windows(self.text[start:stop] for start, stop in spans)

    def blocks(self, count: int) -> Iterator[lmloom.Tokenised]:
        """Cut it into stretches of equal bytes, which any tokenizer finds at the same places."""
        data, tokenizer = self.spec.data, self.spec.tokenizer
        sizes = [len(tokenizer.decode_bytes([symbol])) for symbol in range(tokenizer.size)]
        edges = _equal_stretches(self.text, np.array(sizes), count)
        if self._prompts or not np.diff(edges).all():
            return
        is_whole = data is None or (data.stream and not data.pack)
        ends = np.zeros(0, np.int64) if is_whole else self.text.edges()
        for start, stop in itertools.pairwise(edges):
            inside = ends[(start < ends) & (ends < stop)]
            first = max(start - self.spec.history, int(ends[ends <= start].max(initial=0)))
            texts = np.split(self.text[first:stop], inside - first)
            yield _Block(tokenizer, texts, given=start - first)

    def frequencies(self) -> Ids:
        return self.text.frequencies(self.spec.classes)

    def report(self, *, trained: bool) -> dict[str, int]:
        """Count the `records` and `tokens` that are read, and the documents that are too long."""
        assert self.spec.data
        if self.spec.data.stream or not (trained or self.spec.objective.answer_tokens):
            return {"records": max(self.text.totals["documents"], 1), "tokens": self.tokens}
        owners, starts, stops, lost = _document_rows(self.text, self.spec)
        return {"records": len(np.unique(owners)), "tokens": int((stops - starts).sum()), **lost}

    def dataset(self) -> lmloom.Dataset:
        assert self.spec.data
        if not self.spec.data.stream:
            return DocumentDataset(self.text, self.spec)
        sizes = self.text, Limit.of(self.spec).window, self.spec.tokenizer.bos
        if self.spec.data.pack:
            return PackedDataset(*sizes)
        return StreamDataset(*sizes, self.spec.history)


def _equal_stretches(text: Tokens, sizes: Ids, count: int) -> list[int]:
    """The edges of so many stretches of equal bytes. `sizes` has the bytes of each symbol."""
    wanted = text.frequencies(len(sizes)) @ sizes * np.arange(1, count) / count
    edges, done = np.zeros(count - 1, np.int64), 0
    for start in range(0, len(text), _READ_AT_ONCE):
        ends = done + sizes[text[start : start + _READ_AT_ONCE]].cumsum()
        edges, done = edges + ends.searchsorted(wanted, side="right"), ends[-1]
    return [0, *edges.tolist(), len(text)]


class _Block(lmloom.Tokenised):
    """Some texts that are cut from held-out text. The first starts with the model's history."""

    def __init__(self, tokenizer: lmloom.Tokenizer, texts: list[Ids], given: int) -> None:
        self.tokenizer, self.texts, self.given = tokenizer, texts, given
        self.tokens, self.counts = sum(map(len, texts)) - given, {}

    def totals(self) -> dict[str, int]:
        scored = self.texts[0][self.given :], *self.texts[1:]
        spelled = [self.tokenizer.decode_bytes(ids.tolist()) for ids in scored]
        words = sum(len(text.split()) + 1 for text in spelled)
        return {"tokens": self.tokens, "bytes": max(sum(map(len, spelled)), 1), "words": words}

    def batches(
        self, windows: Callable[[Iterable[Any]], Iterable[lmloom.Batch]], size: int
    ) -> Iterable[lmloom.Batch]:
        return windows(self.texts)


class StreamDataset(lmloom.Dataset):
    """A ring: the EOS that ends its last document starts its first. So no window is short."""

    stream = True

    def __init__(self, text: Tokens, context: int, bos: int, history: int = 0) -> None:
        self.text, self.context, self.bos, self.tokens = text, context, bos, len(text)
        self.history = history
        self.lengths = np.broadcast_to(context, -(-len(text) // context))
        self._bos_share = max(1 / _BOS_PERIOD - text.totals["documents"] / len(self), 0)

    def batch(self, items: Iterable[int]) -> lmloom.Batch:
        numbers = np.fromiter(items, np.int64)
        return self.windows(numbers * self.context, numbers)

    def windows(
        self, starts: ArrayLike, numbers: ArrayLike, *, carry: bool = False
    ) -> lmloom.Batch:
        numbers, share = np.asarray(numbers), self._bos_share
        from_bos = np.floor((numbers + 1) * share) > np.floor(numbers * share)  # evenly spread
        firsts = np.asarray(starts).tolist()
        rows = np.array([self.text.ring(at - 1, self.context + 1) for at in firsts], np.int64)
        rows[:, 0] = np.where(from_bos, self.bos, rows[:, 0])
        batch = lmloom.Batch.from_ids(torch.from_numpy(rows))
        if carry:
            return attrs.evolve(batch, carry=lmloom.Carry(follows=not from_bos))
        if not self.history:
            return batch
        return attrs.evolve(batch, extras={"history": self._before(firsts, from_bos)})

    def _before(self, firsts: list[int], from_bos: ArrayLike) -> torch.Tensor:
        """What precedes each window. In a short ring, it stops before it meets the window's end."""
        known = min(self.history, max(len(self.text) - self.context - 1, 0))
        rows = np.full((len(firsts), self.history), self.bos, np.int64)
        for row in np.flatnonzero(~np.broadcast_to(from_bos, len(firsts))) if known else ():
            rows[row, -known:] = self.text.ring(firsts[row] - 1 - known, known)
        return torch.from_numpy(rows)


class _Rows(NamedTuple):
    """Row i is `tokens[starts[i] : stops[i]]`, from the document `owners[i]`.

    `lost` counts any `dropped_examples` or `cut_examples`.
    """

    owners: Ids
    starts: Ids
    stops: Ids
    lost: dict[str, int]


def _divided(edges: Ids, most: int) -> _Rows:
    """Divide each document into rows of at most so many tokens."""
    parts = -(-np.diff(edges) // most)
    owners = np.repeat(np.arange(len(parts)), parts)
    numbers = np.arange(len(owners)) - (np.cumsum(parts) - parts)[owners]
    starts = edges[owners] + numbers * most
    return _Rows(owners, starts, np.minimum(edges[owners + 1], starts + most), {})


def _are_prompts(spec: lmloom.Spec) -> bool:
    """Whether the documents are prompts, which have to leave room for the model's answers."""
    return bool(spec.objective.answer_tokens) and Limit.of(spec).too_long != "truncate"


def _document_rows(text: Tokens, spec: lmloom.Spec) -> _Rows:
    """A long document is split, unless the spec says otherwise. A prompt cannot be split."""
    limit, edges, are_prompts = Limit.of(spec), text.edges(), _are_prompts(spec)
    most = limit.tokens if are_prompts else limit.window
    owners, starts, stops = np.arange(len(edges) - 1), edges[:-1], edges[1:]
    lengths = stops - starts
    long = np.flatnonzero(lengths > most)
    if not len(long):
        return _Rows(owners, starts, stops, {})
    if limit.too_long in ("cut", "truncate"):
        lost = {"cut_examples": len(long)}
        if are_prompts:  # The answer goes on from its end.
            return _Rows(owners, np.maximum(starts, stops - most), stops, lost)
        return _Rows(owners, starts, np.minimum(stops, starts + most), lost)
    if limit.too_long == "drop" and len(long) < len(owners):
        kept = lengths <= most
        return _Rows(owners[kept], starts[kept], stops[kept], {"dropped_examples": len(long)})
    if are_prompts or limit.too_long == "drop":
        opening = spec.tokenizer.decode(text[starts[long[0]] : stops[long[0]]][:40].tolist())
        raise limit.refusal(f"the document {opening[:40]!r}", lengths[long].tolist(), len(owners))
    return _divided(edges, most)


class DocumentDataset(lmloom.Dataset):
    """An item is a document from BOS on, or a later part of a long one from the token before it."""

    def __init__(self, text: Tokens, spec: lmloom.Spec) -> None:
        limit = Limit.of(spec)
        self.text, self.context, self.bos = text, limit.window, spec.tokenizer.bos
        self._owners, self._starts, self._stops, _ = _document_rows(text, spec)
        self._follows = np.diff(self._owners, prepend=-1) == 0
        self.lengths = self._stops - self._starts
        if limit.too_long == "truncate":  # Its order goes by the uncut lengths.
            self.lengths = np.diff(text.edges())
        self.tokens = int(self.lengths.sum())

    def batch(self, items: Iterable[int]) -> lmloom.Batch:
        items = list(items)
        starts, stops = self._starts[items], self._stops[items]
        follows = self._follows[items].astype(np.int64)
        rows = np.full((len(items), (stops - starts).max() + 1), self.bos, np.int64)
        for row, start, stop, before in zip(rows, starts, stops, follows, strict=True):
            row[1 - before : stop - start + 1] = self.text[start - before : stop]
        real = np.arange(rows.shape[1] - 1) < (stops - starts)[:, None]
        mask = None if real.all() else torch.from_numpy(real)
        extras = {
            "owner": torch.from_numpy(self._owners[items]),
            "start": torch.from_numpy(follows),
        }
        batch = lmloom.Batch.from_ids(torch.from_numpy(rows))
        return attrs.evolve(batch, real=mask, scored=mask, extras=extras)


class PackedDataset(lmloom.Dataset):
    """An item is a row of whole documents. Only one that is longer than a row is divided."""

    def __init__(self, text: Tokens, context: int, bos: int) -> None:
        self.text, self.context, self.bos, self.tokens = text, context, bos, len(text)
        owners, self._starts, self._stops, _ = _divided(text.edges(), context)
        self._opens, sizes = np.diff(owners, prepend=-1) != 0, self._stops - self._starts
        self._members, self._rows = first_fit_decreasing(sizes, context)
        self.lengths = np.add.reduceat(sizes[self._members], self._rows[:-1])

    def batch(self, items: Iterable[int]) -> lmloom.Batch:
        items = list(items)
        real = np.arange(self.context) < self.lengths[items, None]
        ids, targets = np.full((2, *real.shape), self.bos)
        documents = np.full(real.shape, -1)
        for row, item in enumerate(items):
            at = 0
            for number, part in enumerate(self._members[self._rows[item] : self._rows[item + 1]]):
                start, stop = self._starts[part], self._stops[part]
                tokens = self.text.ring(start - 1, stop - start + 1)
                own = row, slice(at, at + stop - start)
                ids[own], targets[own], documents[own] = tokens[:-1], tokens[1:], number
                if self._opens[part]:
                    ids[row, at] = self.bos
                at += stop - start
        return lmloom.Batch(
            ids=torch.from_numpy(ids),
            targets=torch.from_numpy(targets),
            real=None if real.all() else torch.from_numpy(real),
            documents=torch.from_numpy(documents),
        )


def first_fit_decreasing(sizes: Ids, capacity: int) -> tuple[Ids, Ids]:
    """The items in the order of their bins, and the edges of the bins among them.

    It works on the counts of the sizes, and makes at once all bins that are filled alike.
    """
    shuffled = np.random.default_rng(0).permutation(len(sizes))  # Neighbours go to other bins.
    keys = sizes[shuffled].astype(np.min_scalar_type(capacity))
    queue, counts = shuffled[np.argsort(keys, kind="stable")], np.bincount(keys)
    left, tops = counts.tolist(), np.cumsum(counts).tolist()
    available, members, widths = np.flatnonzero(counts).tolist(), [], []
    while available:
        pattern, room, place = {}, capacity, len(available)
        while place := bisect.bisect_right(available, room, hi=place):
            place -= 1
            size = available[place]
            pattern[size] = min(room // size, left[size])
            room -= size * pattern[size]
        bins, columns = min(left[size] // count for size, count in pattern.items()), []
        for size, count in pattern.items():
            left[size] -= bins * count
            tops[size] -= bins * count
            columns.append(queue[tops[size] :][: bins * count].reshape(bins, count))
            if not left[size]:
                del available[bisect.bisect_left(available, size)]
        members.append(np.hstack(columns).ravel())
        widths.append(np.full(bins, sum(pattern.values())))
    return np.concatenate(members), np.cumsum(np.concatenate([[0], *widths]))
