"""The places in running text where a split may cut, and those that it should avoid."""

import array
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST = 2**16  # places of each kind
_GUTENBERG = re.compile(rb"\*\*\* ?(START|END) OF TH(?:E|IS) PROJECT GUTENBERG.*")
_LONGEST_LICENCE = 2**15  # bytes


class _Thinned:
    """Every place at first, then every second, every fourth and so on, to bound their number."""

    def __init__(self) -> None:
        self.places, self._seen, self._step = array.array("q"), 0, 1

    def extend(self, places: list[int]) -> None:
        self.places.extend(places[(-self._seen - 1) % self._step :: self._step])
        self._seen += len(places)
        while len(self.places) > _MOST:
            self.places, self._step = self.places[1::2], 2 * self._step


class Landmarks:
    """The ends of documents and lines, and the `boilerplate` round Project Gutenberg's books."""

    def __init__(self) -> None:
        self._documents, self._lines = _Thinned(), _Thinned()
        self._markers: list[tuple[bool, int, int]] = []
        self._size, self._tail = 0, b""

    def add(self, text: bytes, last: bool) -> None:
        start, self._size = self._size, self._size + len(text)
        if b"\n" in text:
            breaks = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
            self._lines.extend((breaks + start + 1).tolist())
        if last:
            self._documents.extend([self._size])
        if b"PROJECT GUTENBERG" in (seen := self._tail + text):
            offset = start - len(self._tail)
            for match in _GUTENBERG.finditer(seen):
                begin, end = (offset + at for at in match.span())
                self._markers.append((match[1] == b"START", begin, end))
        self._tail = b"" if last else text[-64:]

    def as_arrays(self, file_ends: list[int]) -> dict[str, NDArray[Any]]:
        return {
            "documents": np.array(self._documents.places, np.int64),
            "lines": np.array(self._lines.places, np.int64),
            "boilerplate": np.array(self._boilerplate(file_ends), np.int64).reshape(-1, 2),
        }

    def _boilerplate(self, file_ends: list[int]) -> list[tuple[int, int]]:
        """What comes before a book's first marker or after its second, within its file."""
        edges, spans = np.array([0, *file_ends]), []
        for number, (opens, begin, end) in enumerate(self._markers):
            file = np.searchsorted(edges, begin, "right")
            if opens:
                spans.append((max(edges[file - 1], begin - _LONGEST_LICENCE // 8), end))
            else:
                following = [at for is_start, at, _ in self._markers[number:][:3] if is_start]
                spans.append((begin, min(edges[file], begin + _LONGEST_LICENCE, *following)))
        return spans
