"""A tokenised split: shards of numbers, on disk or in memory, that read as one sequence."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from lmloom._errors import LmloomError

Ids = NDArray[np.integer]


@attrs.frozen
class Stretch:
    """So many numbers in a file, from the byte `offset` on.

    They are read as they are asked for. A mapping would keep each page that it touched in memory.
    """

    file: str
    dtype: str
    offset: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> Ids:
        wanted = self.part(*span.indices(self.count)[:2])
        values = np.empty(len(wanted), self.dtype)
        try:
            with open(self.file, "rb") as file:
                file.seek(wanted.offset)
                if file.readinto(values.data) == values.nbytes:
                    return values
            reason = "it has been cut short"
        except OSError as error:
            reason = str(error.strerror)
        raise LmloomError(f"cannot read the tokens in {self.file}: {reason}")

    def part(self, start: int, stop: int) -> "Stretch":
        offset = self.offset + start * np.dtype(self.dtype).itemsize
        return attrs.evolve(self, offset=offset, count=max(stop - start, 0))


@attrs.frozen(eq=False)
class Shard:
    """`columns` describe its documents, and "ends" among them has the place after each.

    "symbols" and "counts" say how often each target occurs.
    """

    values: Ids | Stretch
    columns: Mapping[str, Ids]
    totals: Mapping[str, int]


def counted_targets(frequencies: Ids) -> dict[str, Ids]:
    return {"symbols": np.flatnonzero(frequencies), "counts": frequencies[frequencies > 0]}


def frequencies_in(shards: Iterable[Shard]) -> Ids:
    total = np.zeros(0, np.int64)
    for shard in shards:
        symbols = shard.columns["symbols"]
        total = np.pad(total, (0, max(symbols.max(initial=-1) + 1 - len(total), 0)))
        total[symbols] += shard.columns["counts"]
    return total


class Tokens:
    """Of running text, every document's ids and its EOS, one after another."""

    def __init__(self, shards: Sequence[Shard], frequencies: Ids | None = None) -> None:
        self.shards = shards
        self._frequencies = frequencies_in(shards) if frequencies is None else frequencies
        self._starts = [0, *itertools.accumulate(len(shard.values) for shard in shards)]
        self.totals: collections.Counter[str] = collections.Counter()
        for shard in shards:
            self.totals.update(shard.totals)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> Ids:
        start, stop, _ = span.indices(len(self))
        first = bisect.bisect_right(self._starts, start) - 1
        parts = [
            self.shards[i].values[max(start - self._starts[i], 0) : stop - self._starts[i]]
            for i in range(first, bisect.bisect_left(self._starts, stop))
        ]
        return parts[0] if len(parts) == 1 else _joined(parts)

    def ring(self, start: int, count: int) -> Ids:
        """After the end they start again."""
        first = self[start % len(self) : start % len(self) + count]
        rest = count - len(first)
        return np.concatenate([first, np.resize(self[:rest], rest)]) if rest else first

    def frequencies(self, size: int) -> Ids:
        """Of each of at least so many symbols."""
        return np.pad(self._frequencies, (0, max(size - len(self._frequencies), 0)))

    def column(self, name: str) -> Ids:
        return _joined([shard.columns[name] for shard in self.shards])

    def edges(self) -> Ids:
        """Document i is `tokens[edges[i] : edges[i + 1]]`. The last may lack its EOS."""
        starts = zip(self.shards, self._starts, strict=False)
        ends = (shard.columns["ends"].astype(np.int64) + start for shard, start in starts)
        edges = _joined([np.zeros(1, np.int64), *ends])
        return edges if edges[-1] == len(self) else np.append(edges, len(self))


def _joined(parts: Sequence[Ids]) -> Ids:
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)
