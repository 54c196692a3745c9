"""How much of one text occurs in another, estimated from a bounded sample of each.

Two kinds of unit are compared, both without their white space. Shingles, the runs of 64 bytes at
every offset, find a passage however it is wrapped. Whole lines find rows that were reordered.
A unit's own bytes give it a rank, and the lowest ranks are kept, so all texts keep the same units.
"""

import zlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lmloom._data.spans import Spans

SHINGLE = 64  # bytes, or about 14 words of English
SHORTEST_LINE = 20  # bytes. Shorter ones, such as speakers' names, repeat by nature.
MOST_SHINGLES, MOST_LINES = 2**19, 2**17

_CHUNK = 2**17  # bytes hashed at once
_FEWEST = 3  # matches in a sample that are more than chance
_GRAM, _RANKS = 16, 2**16  # the bytes that decide a rank, and the number of ranks
_UNIT = np.dtype([("hash", "u8"), ("position", "i8"), ("size", "u4"), ("rank", "u2")])

Units = NDArray[np.void]


class _Sample:
    """The units whose rank is below `limit`, which halves whenever they grow too many."""

    def __init__(self, limit: int = _RANKS, units: bytes = b"") -> None:
        self.limit, self._units = limit, bytearray(units)

    @property
    def units(self) -> Units:
        return self._below(self.limit)

    def add(self, most: int, **columns: NDArray[np.number] | int) -> None:
        units = np.empty(np.size(columns["rank"]), _UNIT)
        for name, column in columns.items():
            units[name] = column
        self._units += units.tobytes()
        while len(self._units) > most * _UNIT.itemsize:
            self.limit //= 2
            self._units = bytearray(self.units.tobytes())

    def within(self, spans: Spans, limit: int) -> Units:
        units = self._below(limit)
        edges_passed = np.searchsorted(np.ravel(spans), units["position"], side="right")
        return units.compress(edges_passed % 2 == 1)

    def _below(self, limit: int) -> Units:
        units = np.frombuffer(self._units, _UNIT)
        return units.compress(units["rank"] < limit)


class Sketch:
    """A sample of a text's shingles and lines, each with its approximate position in bytes."""

    def __init__(self) -> None:
        self.shingles, self.lines = _Sample(), _Sample()
        self.size = self.unspaced = 0  # bytes
        self._waiting, self._flushed = bytearray(), 0

    def as_arrays(self) -> dict[str, NDArray[Any]]:
        self.flush()
        sizes = np.array([self.size, self.unspaced, self.shingles.limit, self.lines.limit])
        return {"sizes": sizes, "shingles": self.shingles.units, "lines": self.lines.units}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        sketch = cls()
        sketch.size, sketch.unspaced, *limits = arrays["sizes"].tolist()
        units = (arrays[name].tobytes() for name in ("shingles", "lines"))
        sketch.shingles, sketch.lines = map(_Sample, limits, units)
        return sketch

    def add(self, text: bytes, last: bool) -> None:
        """The next chunk of the text. The end of a document ends a line."""
        self._waiting += text + b"\n" if last else text
        self.size += len(text)
        if len(self._waiting) >= _CHUNK:
            self.flush()

    def flush(self) -> None:
        """Sample what is waiting. The few units that straddle two chunks are lost."""
        lines = bytes(self._waiting).translate(None, b" \t\r")
        text, breaks = lines.replace(b"\n", b""), np.frombuffer(lines, np.uint8) == ord("\n")
        if len(text) >= SHORTEST_LINE:
            ranks, stops = _ranks(text), np.flatnonzero(breaks)
            self._add_lines(text, ranks, stops - np.arange(len(stops)))
            self._add_shingles(text, ranks[: max(len(text) - SHINGLE + 1, 0)])
        self.unspaced += len(text)
        self._waiting, self._flushed = bytearray(), self.size

    def _add_shingles(self, text: bytes, ranks: NDArray[np.uint16]) -> None:
        starts = np.flatnonzero(ranks < self.shingles.limit)
        words = np.ndarray((len(ranks), SHINGLE // 8), "<u8", text, strides=(1, 8))[starts]
        hashes = np.zeros(len(starts), np.uint64)
        for word in words.T:
            hashes = (hashes ^ hashes >> np.uint64(32) ^ word) * np.uint64(0x9E3779B97F4A7C15)
        most = min(2**15 + self.size // SHINGLE, MOST_SHINGLES)  # Neighbours tell the same.
        positions = self._positions(starts + SHINGLE // 2, len(text))
        self.shingles.add(most, hash=hashes, position=positions, size=1, rank=ranks[starts])

    def _add_lines(self, text: bytes, ranks: NDArray[np.uint16], stops: NDArray[np.intp]) -> None:
        sizes = np.diff(stops, prepend=0)
        stops, sizes = stops[sizes >= SHORTEST_LINE], sizes[sizes >= SHORTEST_LINE]
        rank = ranks[stops - sizes] ^ ranks[stops - sizes // 2 - _GRAM // 2] ^ ranks[stops - _GRAM]
        stops, sizes, rank = (each[rank < self.lines.limit] for each in (stops, sizes, rank))
        lines = map(text.__getitem__, map(slice, (stops - sizes).tolist(), stops.tolist()))
        hashes = sizes << 32 | np.fromiter(map(zlib.crc32, lines), np.int64)
        positions = self._positions(stops - sizes // 2, len(text))
        self.lines.add(MOST_LINES, hash=hashes, position=positions, size=sizes, rank=rank)

    def _positions(self, offsets: NDArray[np.intp], length: int) -> NDArray[np.intp]:
        """As if the white space had been spread evenly over the chunk."""
        return self._flushed + offsets * (self.size - self._flushed) // length


def _ranks(text: bytes) -> NDArray[np.uint16]:
    """A cheap hash of the 16 bytes at each offset, made from those of 1, 2, 4 and 8."""
    ranks = np.frombuffer(text, np.uint8).astype(np.uint16)
    for reach, factor in ((1, 40503), (2, 30893), (4, 52429), (8, 19037)):
        ranks = ranks[:-reach] * np.uint16(factor) + ranks[reach:]
    return ranks * np.uint16(45677)


def shared(held_out: Sketch, spans: Spans, trained: Sketch, trained_spans: Spans) -> float:
    """The share of some spans of one text that occurs in some spans of another, or of the same."""

    def found(ours: _Sample, theirs: _Sample) -> tuple[Units, int, float]:
        """The sampled units that both have, the number that we have, and the rate of sampling."""
        limit = min(ours.limit, theirs.limit)
        units = ours.within(spans, limit)
        both = units[np.isin(units["hash"], theirs.within(trained_spans, limit)["hash"])]
        chance = limit < _RANKS and len(both) < _FEWEST
        return both[:0] if chance else both, len(units), limit / _RANKS

    shingles, count, _ = found(held_out.shingles, trained.shingles)
    lines, _, rate = found(held_out.lines, trained.lines)
    # A line counts once, as one that the held-out text itself repeats is a heading or a refrain.
    line_bytes = int(lines["size"][np.unique(lines["hash"], return_index=True)[1]].sum())
    size = sum(stop - start for start, stop in spans) * held_out.unspaced / held_out.size
    return max(len(shingles) / max(count, 1), min(line_bytes / max(size * rate, 1), 1))
