"""A split is some spans of a corpus's bytes. This is how they are chosen, and how they are read."""

import array
import bisect
import codecs
import collections
import itertools
import math
import operator
import random
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np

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
    return [_merged((each[split], each[split + 1]) for each in edges) for split in range(3)]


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
        _merged(itertools.compress(itertools.pairwise(itertools.chain([0], ends)), fates == fate))
        for fate in range(3)
    ]


def half_of(spans: Spans, half: int) -> Spans:
    """Every other one of some equal stretches, so that the two halves are alike."""
    size, done, chosen = sum(stop - start for start, stop in spans), 0, []
    edges = [size * number // _STRETCHES for number in range(_STRETCHES + 1)]
    for start, stop in spans:
        for low, high in zip(edges[half - 1 :: 2], edges[half::2], strict=False):
            chosen.append((start + max(low - done, 0), min(start + high - done, stop)))
        done += stop - start
    return _merged(span for span in chosen if span[0] < span[1])


def _merged(spans: Iterable[tuple[int, int]]) -> Spans:
    merged: Spans = []
    for start, stop in spans:
        if merged and merged[-1][1] == start:
            merged[-1] = merged[-1][0], stop
        elif start < stop:
            merged.append((start, stop))
    return merged


class Selection:
    """The text in some spans. A string goes where it ends; blocks are cut at a character."""

    def __init__(self, spans: Spans, position: int = 0, checksum: int = 0) -> None:
        self.edges = [edge for span in spans for edge in span]
        self.position, self.checksum = position, checksum
        """Of all that has been read, inside the spans or not."""

    def holds(self, end: int) -> bool:
        return bisect.bisect_left(self.edges, end) % 2 == 1

    def of(self, documents: Iterable[Document]) -> Iterator[Document]:
        """What one span has of a document is a document."""
        for document in documents:
            before = self.position
            if isinstance(document, str):
                self._read(document)
                if self.holds(self.position):
                    yield document
            else:
                for _, parts in itertools.groupby(self._clip(document), operator.itemgetter(0)):
                    yield (text for _, text in parts)
            self.checksum += self.position > before

    def _read(self, text: str) -> bytes:
        encoded = utf8(text)
        self.position += len(encoded)
        self.checksum = zlib.crc32(encoded, self.checksum) if encoded else self.checksum
        return encoded

    def _clip(self, blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
        """The parts of each block, with the number of the span that each is in."""
        for block in blocks:
            start, encoded = self.position, self._read(block)
            first, last = (bisect.bisect_right(self.edges, at) for at in (start, self.position))
            for span in range(first // 2, (last + 1) // 2):
                edges = self.edges[2 * span : 2 * span + 2]
                begin, end = (_characters(encoded, edge - start) for edge in edges)
                yield span, block[begin:end]


def _characters(encoded: bytes, size: int) -> int:
    """How many whole characters the first `size` bytes hold."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    return len(decoder.decode(encoded[: max(size, 0)], final=size >= len(encoded)))
