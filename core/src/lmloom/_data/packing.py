"""Running text in rows of whole documents, which cannot see each other."""

import bisect
from collections.abc import Iterable

import numpy as np
import torch

from lmloom._data.tokens import Ids, Tokens
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.loader import Dataset


class PackedDataset(Dataset):
    """An item is a row. Only a document that is longer than a row is divided, and none is lost."""

    def __init__(self, text: Tokens, context: int, bos: int) -> None:
        self.text, self.context, self.bos, self.tokens = text, context, bos, len(text)
        edges = text.edges()
        parts = -(-np.diff(edges) // context)
        number = np.arange(parts.sum()) - np.repeat(np.cumsum(parts) - parts, parts)
        self._edges = np.append(np.repeat(edges[:-1], parts) + number * context, len(text))
        self._opens, sizes = number == 0, np.diff(self._edges)
        self._members, self._rows = first_fit_decreasing(sizes, context)
        self.lengths = np.add.reduceat(sizes[self._members], self._rows[:-1])

    def batch(self, items: Iterable[int]) -> Batch:
        items = list(items)
        real = np.arange(self.context) < self.lengths[items, None]
        ids, targets = np.full((2, *real.shape), self.bos)
        documents = np.full(real.shape, -1)
        for row, item in enumerate(items):
            at = 0
            for number, part in enumerate(self._members[self._rows[item] : self._rows[item + 1]]):
                start, stop = self._edges[part : part + 2]
                tokens = self.text.ring(start - 1, stop - start + 1)
                own = row, slice(at, at + stop - start)
                ids[own], targets[own], documents[own] = tokens[:-1], tokens[1:], number
                if self._opens[part]:
                    ids[row, at] = self.bos
                at += stop - start
        return Batch(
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
            size = available[place := place - 1]
            pattern[size] = min(room // size, left[size])
            room -= size * pattern[size]
        bins, columns = min(left[size] // each for size, each in pattern.items()), []
        for size, each in pattern.items():
            left[size] -= bins * each
            tops[size] -= bins * each
            columns.append(queue[tops[size] :][: bins * each].reshape(bins, each))
            if not left[size]:
                del available[bisect.bisect_left(available, size)]
        members.append(np.hstack(columns).ravel())
        widths.append(np.full(bins, sum(pattern.values())))
    return np.concatenate(members), np.cumsum(np.concatenate([[0], *widths]))
