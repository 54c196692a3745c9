"""A reader's documents in chunks, and the spans of their bytes that a split selects."""

import bisect
import codecs
import hashlib
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

import lmloom

Spans = list[tuple[int, int]]
"""Pairs of a start and a stop, which are in order and do not touch."""

_STRETCHES = 16  # of a split that is halved
CHUNK = 16_384  # characters

# Up to the last space that follows a word, or failing that, to the last that follows anything.
_CUTS = re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL)


class Chunk(NamedTuple):
    """Some text of a document, and whether it is the last."""

    text: str
    last: bool


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def chunks(documents: Iterable[lmloom.Document]) -> Iterator[Chunk]:
    """Cut documents to a bounded length, where a tokenizer would cut them anyway.

    The cuts depend on a document's text alone, not on its blocks. Empty documents vanish.
    """
    for document in documents:
        rest = ""
        for block in [document] if isinstance(document, str) else document:
            text, start = rest + block, 0
            while len(text) - start > CHUNK:
                stop = _cut(text, start)
                yield Chunk(text[start:stop], last=False)
                start = stop
            rest = text[start:]
        if rest:
            yield Chunk(rest, last=True)


def _cut(text: str, start: int) -> int:
    for pattern in _CUTS:
        if match := pattern.match(text, start, start + CHUNK):
            return match.end()
    return start + CHUNK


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
    edges = edges_of(others)
    left: Spans = []
    for start, stop in spans:
        first, last = bisect.bisect_right(edges, start), bisect.bisect_left(edges, stop)
        own = [start, *edges[first:last], stop]
        own = own[first % 2 : len(own) - last % 2]  # An end that lies in another span goes.
        left += zip(own[::2], own[1::2], strict=True)
    return left


def holds(edges: ArrayLike, ends: ArrayLike) -> NDArray[np.bool_]:
    """Which of some things end inside the spans that have these edges."""
    inside: NDArray[np.bool_] = np.searchsorted(edges, ends) % 2 == 1
    return inside


def edges_of(spans: Spans) -> list[int]:
    return [edge for span in spans for edge in span]


def fingerprint_of(digest: str, spans: Spans) -> str:
    listed = ",".join(f"{start}:{stop}" for start, stop in spans)
    return f"{digest}[{hashlib.sha256(listed.encode()).hexdigest()[:16] if spans[1:] else listed}]"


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

    def blocks(self, documents: Iterable[lmloom.Document]) -> Iterator[Block]:
        for number, document in enumerate(documents):
            before, whole = self.position, isinstance(document, str)
            for text in [document] if isinstance(document, str) else document:
                start, encoded = self.position, utf8(text)
                self.position += len(encoded)
                if encoded:
                    self.checksum = zlib.crc32(encoded, self.checksum)
                yield Block(number, start, text, encoded, whole)
            if self.position > before:
                self.checksum += 1


class Selection:
    """The text in some spans, less any `copies`. A string goes where it ends; blocks are cut."""

    def __init__(self, spans: Spans, copies: Spans) -> None:
        self._spans, self._copies = edges_of(spans), copies
        self._kept = edges_of(without(spans, copies))
        self._uncopied = edges_of(without([(0, sys.maxsize)], copies))

    def parts(self, block: Block) -> list[tuple[int, str]]:
        """Select from a block. Each part comes with the number of its span."""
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
