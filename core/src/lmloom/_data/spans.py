"""A split is some spans of a corpus's bytes. This is how they are chosen, and how they are read."""

import array
import bisect
import codecs
import collections
import itertools
import math
import random
import sys
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lmloom._data.chunks import utf8
from lmloom._interfaces.data import Document

Spans = list[tuple[int, int]]
"""Each has a start and a stop. They are in order, and do not touch."""

_STRETCHES = 16


def cut_ends(ends: Sequence[int], validation: Fraction, test: Fraction) -> list[Spans]:
    """Train, validation and test, in that order within each of the parts that end at `ends`."""
    fractions = (0, 1 - validation - test, 1 - test, 1)
    edges = [
        [start + math.floor((stop - start) * fraction) for fraction in fractions]
        for start, stop in itertools.pairwise([0, *ends])
    ]
    return [merged((each[split], each[split + 1]) for each in edges) for split in range(3)]


def cut_shuffled(
    ends: Sequence[int], labels: Iterable[Hashable], validation: Fraction, test: Fraction
) -> list[Spans]:
    """Train, validation and test, each with its fraction of the parts that have each label.

    What rounding takes from one label goes to the next, and training keeps one part of each.
    The seed is fixed, so that runs which differ in their own seeds share their held-out data.
    """
    draw = random.Random(0).random
    strata: dict[Hashable, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
    for number, label in zip(range(len(ends)), labels, strict=False):
        strata[label].append(number)
    fates, taken, seen = np.zeros(len(ends), np.int8), [0, 0], 0
    for stratum in strata.values():
        draws = np.fromiter(iter(draw, None), float, len(stratum))
        left = np.asarray(stratum)[np.argsort(draws, kind="stable")]
        seen += len(stratum)
        for split, fraction in enumerate((validation, test)):
            count = max(min(round(seen * fraction) - taken[split], len(left) - 1), 0)
            left, chosen = np.split(left, [len(left) - count])
            fates[chosen], taken[split] = split + 1, taken[split] + count
    return [
        merged(itertools.compress(itertools.pairwise(itertools.chain([0], ends)), fates == fate))
        for fate in range(3)
    ]


def half_of(spans: Spans, half: int) -> Spans:
    """Every other one of some equal stretches, so that the two halves are alike."""
    size, done, chosen = size_of(spans), 0, []
    edges = [size * number // _STRETCHES for number in range(_STRETCHES + 1)]
    for start, stop in spans:
        for low, high in zip(edges[half - 1 :: 2], edges[half::2], strict=False):
            chosen.append((start + max(low - done, 0), min(start + high - done, stop)))
        done += stop - start
    return merged(span for span in chosen if span[0] < span[1])


def merged(spans: Iterable[tuple[int, int]], across: int = 0) -> Spans:
    """The union of some spans, with any gaps between them of up to `across` bytes."""
    union: Spans = []
    for start, stop in sorted(spans):
        if union and start <= union[-1][1] + across:
            union[-1] = union[-1][0], max(stop, union[-1][1])
        elif start < stop:
            union.append((start, stop))
    return union


def size_of(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def without(spans: Spans, others: Spans) -> Spans:
    edges = _edges(others)
    left: Spans = []
    for start, stop in spans:
        first, last = bisect.bisect_right(edges, start), bisect.bisect_left(edges, stop)
        own = [start] * (first % 2 == 0) + edges[first:last] + [stop] * (last % 2 == 0)
        left += zip(own[::2], own[1::2], strict=True)
    return left


def holds(edges: ArrayLike, ends: ArrayLike) -> NDArray[np.bool_]:
    """Which of some things end inside the spans that have these edges."""
    inside: NDArray[np.bool_] = np.searchsorted(edges, ends) % 2 == 1
    return inside


def _edges(spans: Spans) -> list[int]:
    return [edge for span in spans for edge in span]


class Block(NamedTuple):
    """A document that came as a string and is `whole`, or a block of one that did not."""

    document: int
    start: int
    text: str
    encoded: bytes
    whole: bool


class Reading:
    """Numbers some documents' blocks, and keeps the position and the checksum of what is read."""

    def __init__(self, position: int = 0, checksum: int = 0) -> None:
        self.position, self.checksum = position, checksum

    def blocks(self, documents: Iterable[Document]) -> Iterator[Block]:
        for number, document in enumerate(documents):
            before, whole = self.position, isinstance(document, str)
            for text in [document] if isinstance(document, str) else document:
                start, encoded = self.position, utf8(text)
                self.position += len(encoded)
                self.checksum = zlib.crc32(encoded, self.checksum) if encoded else self.checksum
                yield Block(number, start, text, encoded, whole)
            self.checksum += self.position > before


class Selection:
    """The text in some spans, less any `copies`. A string goes where it ends; blocks are cut."""

    def __init__(self, spans: Spans, copies: Spans) -> None:
        self._spans, self._copies = _edges(spans), copies
        self._kept = _edges(without(spans, copies))
        self._uncopied = _edges(without([(0, sys.maxsize)], copies))

    def parts(self, block: Block) -> list[tuple[int, str]]:
        """What it has of a block, each part with the number of its span."""
        if not block.whole:
            return _clipped(block, self._kept)
        if bisect.bisect_left(self._spans, block.start + len(block.encoded)) % 2 == 0:
            return []
        parts = _clipped(block, self._uncopied) if self._copies else [(0, block.text)]
        return [(0, text) for _, text in parts]


def _clipped(block: Block, edges: list[int]) -> list[tuple[int, str]]:
    start, stop = block.start, block.start + len(block.encoded)
    first, last = bisect.bisect_right(edges, start), bisect.bisect_left(edges, stop)
    if first == last:
        return [(first // 2, block.text)] if first % 2 else []
    parts = []
    for span in range(first // 2, (last + 1) // 2):
        begin, end = (_boundary(block.encoded, at - start) for at in edges[2 * span : 2 * span + 2])
        parts.append((span, block.encoded[begin:end].decode(errors="surrogateescape")))
    return parts


def _boundary(encoded: bytes, size: int) -> int:
    """How many of the first `size` bytes are whole characters."""
    if not 0 < size < len(encoded):
        return max(size, 0)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    decoder.decode(encoded[max(size - 4, 0) : size])
    return size - len(decoder.getstate()[0])
