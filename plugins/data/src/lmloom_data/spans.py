"""A split is some spans of a corpus's bytes. These are the operations on sets of spans."""

import bisect
import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Spans = list[tuple[int, int]]
"""Pairs of a start and a stop, which are in order and do not touch."""

_STRETCHES = 16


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
