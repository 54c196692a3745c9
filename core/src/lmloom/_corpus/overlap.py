"""How much of one text occurs in another, estimated from a bounded sample of each.

Two kinds of unit are compared, both without their white space. Shingles, the runs of 64 bytes at
every offset, find a passage however it is wrapped. Whole lines find rows that were reordered.
A unit's own hash decides whether it is sampled, so all texts keep the same ones (Broder 1997).
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from lmloom._corpus.spans import Spans

SHINGLE = 64  # bytes, or about 14 words of English
SHORTEST_LINE = 20  # bytes. Shorter ones, such as speakers' names, repeat by nature.
CAPACITY = 2**19  # units of each kind

_CHUNK = 2**17  # bytes hashed at once
_FEWEST = 4  # matches in a sample that are more than chance
_RANKS = 2**16
_UNIT = np.dtype([("hash", "u8"), ("position", "i8"), ("size", "u4"), ("rank", "u2")])

Units = NDArray[np.void]


class _Sample:
    """The units whose rank is below `limit`, which halves whenever they grow too many."""

    def __init__(self) -> None:
        self.limit, self.count, self.chunks = _RANKS, 0, [np.empty(0, _UNIT)]

    def add(self, **columns: NDArray[np.number] | int) -> None:
        units = np.empty(np.size(columns["hash"]), _UNIT)
        for name, column in columns.items():
            units[name] = column
        self.chunks.append(units)
        self.count += len(units)
        while self.count > CAPACITY or len(self.chunks) > 4096:
            self.limit //= 2 if self.count > CAPACITY else 1
            self.chunks = [self._below(self.limit)]
            self.count = len(self.chunks[0])

    def within(self, spans: Spans, limit: int) -> Units:
        units = self._below(limit)
        edges_passed = np.searchsorted(np.ravel(spans), units["position"], side="right")
        return units.compress(edges_passed % 2 == 1)

    def _below(self, limit: int) -> Units:
        return np.concatenate([each.compress(each["rank"] < limit) for each in self.chunks])


class Sketch:
    """A sample of a text's shingles and lines, each with its approximate position in bytes."""

    def __init__(self) -> None:
        self.shingles, self.lines = _Sample(), _Sample()
        self._waiting = bytearray()
        self._start = self._stop = 0  # the positions of what is waiting
        self._shingle = self._line = b""  # the unfinished ones
        self._printed = 0

    @property
    def density(self) -> float:
        """The share of the bytes that are not white space."""
        return self._printed / self._stop

    def add(self, text: bytes, last: bool) -> None:
        """The next piece of the text. The end of a document ends a line."""
        self._waiting += text + b"\n" * last
        self._stop += len(text)
        if len(self._waiting) >= _CHUNK:
            self.flush()

    def flush(self) -> None:
        lines = bytes(self._waiting).translate(None, b" \t\r\f\v").split(b"\n")
        self._printed += len(text := b"".join(lines))
        self._add_shingles(self._shingle + text)
        lines[0] = self._line + lines[0]
        self._line = lines.pop()[-_CHUNK:]
        self._add_lines(lines)
        self._waiting, self._start = bytearray(), self._stop

    def _add_shingles(self, text: bytes) -> None:
        self._shingle = text[1 - SHINGLE :]
        if len(text) < SHINGLE:
            return
        # A cheap hash ranks every shingle, by doubling its reach. Only the chosen get a good one.
        ranks = np.frombuffer(text, np.uint8).astype(np.uint16)
        for reach, factor in ((1, 40503), (2, 30893), (4, 52429), (8, 19037), (16, 45677)):
            ranks = (ranks[:-reach] ^ ranks[reach:] >> 1) * np.uint16(factor)
        ranks = ranks[: len(text) - SHINGLE + 1]
        chosen = np.flatnonzero(ranks < self.shingles.limit)
        words = np.ndarray((len(ranks), SHINGLE // 8), "<u8", text, strides=(1, 8))[chosen]
        hashes = np.zeros(len(chosen), np.uint64)
        for word in words.T:
            hashes = (hashes ^ hashes >> np.uint64(32) ^ word) * np.uint64(0x9E3779B97F4A7C15)
        positions = self._positions((chosen + SHINGLE / 2) / len(text))
        self.shingles.add(hash=hashes, position=positions, size=1, rank=ranks[chosen])

    def _add_lines(self, lines: list[bytes]) -> None:
        sizes = np.fromiter(map(len, lines), np.int64)
        checksums = np.fromiter(map(zlib.crc32, lines), np.int64)
        middles = (sizes.cumsum() - sizes / 2) / max(sizes.sum(), 1)
        chosen = (checksums % _RANKS < self.lines.limit) & (sizes >= SHORTEST_LINE)
        sizes, checksums = sizes[chosen], checksums[chosen]
        self.lines.add(
            hash=sizes << 32 | checksums,
            position=self._positions(middles[chosen]),
            size=sizes,
            rank=checksums % _RANKS,
        )

    def _positions(self, fractions: NDArray[np.floating]) -> NDArray[np.floating]:
        return self._start + fractions * (self._stop - self._start)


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
    size = sum(stop - start for start, stop in spans) * held_out.density
    return max(len(shingles) / max(count, 1), min(line_bytes / max(size * rate, 1), 1))
