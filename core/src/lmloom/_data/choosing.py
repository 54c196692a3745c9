"""The default split: held-out data that is like the training data, and has some of each corpus.

Nothing here depends on a run's seed, so that all the runs of a sweep share their held-out data.
"""

import itertools
import math
import os
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from lmloom._data.overlap import Table, is_closed, is_common
from lmloom._data.scan import Scan
from lmloom._data.spans import Spans, cut_ends, holds, merged, size_of, without

Ends = NDArray[np.int64]
Fractions = Sequence[Fraction]

MOST_CORPORA = 32
SMALLEST = 3000  # bytes. A tenth of less is too little to divide, and is cut from the end.

_MOST_DOCUMENTS = 1024  # stretches of them
_GOLDEN = (math.sqrt(5) - 1) / 2


def corpus_ends(file_ends: Mapping[str, int], most: float = MOST_CORPORA) -> list[int]:
    """Each file is a corpus or, if they are too many, each series of shards or each folder."""
    ordered = sorted(file_ends, key=file_ends.__getitem__)
    names: list[Callable[[str], str]] = [
        str,
        lambda name: re.sub(r"\d+", "", name),
        os.path.dirname,
    ]
    for name_of in names:
        ends = [file_ends[[*files][-1]] for _, files in itertools.groupby(ordered, name_of)]
        if len(ends) <= min(most, MOST_CORPORA):
            return ends
    return [file_ends[ordered[-1]]]


def cut_text(whole: Scan, file_ends: Mapping[str, int], fractions: Fractions) -> list[Spans]:
    """Train, validation and test, the last two in stretches from throughout each corpus."""
    size, marks = whole.statistics.bytes, whole.landmarks
    divisible = whole.longest <= 4  # A document that comes as a string goes whole.
    ends = corpus_ends(file_ends, size / 256 if divisible else whole.statistics.documents / 10)
    if divisible and size < SMALLEST:
        return cut_ends(ends, *fractions)
    avoided = merged(marks["boilerplate"].tolist())
    held_out: list[Spans] = [[], []]
    for start, stop in itertools.pairwise([0, *ends]):
        count = math.ceil(_stretches(size, fractions) * (stop - start) / size)
        documents, lines = (_between(marks[kind], start, stop) for kind in ("documents", "lines"))
        cuts = [_spread(documents, fractions, _MOST_DOCUMENTS, avoided)]
        if divisible:  # Whole documents if there are enough, or else whole lines if they serve.
            cuts = cuts if len(documents) * sum(fractions) >= 8 else []
            cuts.append(_spread(lines, fractions, count, avoided))
            cuts = [cut for cut in cuts if _is_about(cut, fractions, stop - start)]
        best = cuts[0] if cuts else _spread(_cells(start, stop), fractions, count, avoided)
        held_out = [spans + more for spans, more in zip(held_out, best, strict=True)]
    return _with_rest(held_out, size, fractions)


def cut_ids(file_ends: Mapping[str, int], fractions: Fractions) -> list[Spans]:
    """The same for ids, which have no lines."""
    size = max(file_ends.values())
    ends = corpus_ends(file_ends, size / 256)
    if size < SMALLEST:
        return cut_ends(ends, *fractions)
    held_out: list[Spans] = [[], []]
    for start, stop in itertools.pairwise([0, *ends]):
        count = math.ceil(_stretches(size, fractions) * (stop - start) / size)
        cut = _spread(_cells(start, stop), fractions, count, [])
        held_out = [spans + more for spans, more in zip(held_out, cut, strict=True)]
    return _with_rest(held_out, size, fractions)


def _stretches(size: int, fractions: Fractions) -> float:
    """A larger split has both more stretches and longer ones: 60 of 2 kB, if it has 110 kB."""
    return min(max(math.sqrt(size * max(fractions) / 32), 20), 256)


def _cells(start: int, stop: int) -> Ends:
    count = min(stop - start, 2**18)
    return start + (stop - start) * np.arange(count + 1) // max(count, 1)


def _between(places: Ends, start: int, stop: int) -> Ends:
    return np.concatenate([[start], places[(start < places) & (places < stop)], [stop]])


def _is_about(cut: list[Spans], fractions: Fractions, size: int) -> bool:
    wanted = (size * fraction for fraction in fractions)
    return all(abs(size_of(spans) - n) <= n / 4 for spans, n in zip(cut, wanted, strict=True))


def _spread(edges: Ends, fractions: Fractions, stretches: int, avoided: Spans) -> list[Spans]:
    """Validation and test, from the units between `edges`: a stretch from each equal section."""
    starts, stops = edges[:-1], edges[1:]
    usable = ~(holds(np.ravel(avoided), starts + 1) | holds(np.ravel(avoided), stops))
    counts = [max(round(len(starts) * fraction), 1) if fraction else 0 for fraction in fractions]
    if usable.sum() >= 2 * sum(counts):
        starts, stops = starts[usable], stops[usable]
    cut: list[Spans] = [[], []]
    spare, sections = len(starts) - sum(counts), min(stretches, max(counts))
    draw, at = random.Random(int(edges[0])).random, 0
    for section in range(sections if spare > 0 else 0):
        trained, *sizes = (
            total * (section + 1) // sections - total * section // sections
            for total in (spare, *counts)
        )
        at += (before := int(draw() * (trained + 1)))
        for spans, size in zip(cut, sizes, strict=True):
            spans += _spans(starts[at : at + size], stops[at : at + size])
            at += size
        at += trained - before
    return cut


def _spans(starts: Ends, stops: Ends) -> Spans:
    """Of units that are in order."""
    gaps = np.flatnonzero(starts[1:] != stops[:-1])
    firsts, lasts = np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _with_rest(held_out: list[Spans], size: int, fractions: Fractions) -> list[Spans]:
    """Data that is too small to give each split something is cut at its end."""
    validation, test = map(merged, held_out)
    if any(share and not spans for share, spans in zip(fractions, held_out, strict=True)):
        return cut_ends([size], *fractions)
    return [without([(0, size)], merged(validation + test)), validation, test]


def cut_examples(whole: Scan, file_ends: Mapping[str, int], fractions: Fractions) -> list[Spans]:
    """Train, validation and test, each with its share of the rows of each label and corpus.

    Rows that share a prompt stay together. What rounding takes from one stratum goes to the next.
    """
    ends, keys = np.asarray(whole.example_ends), whole.example_keys
    _, firsts, group_of, sizes = np.unique(
        _groups(keys), return_index=True, return_inverse=True, return_counts=True
    )
    corpora = np.searchsorted(corpus_ends(file_ends, len(ends) / 10), ends)
    are_classes = len(np.unique(keys["label"])) <= len(ends) / 2
    strata = (keys["label"].astype(np.int64) * are_classes * MOST_CORPORA + corpora)[firsts]
    totals = [max(round(len(ends) * fraction), 1) if fraction else 0 for fraction in fractions]
    fates, taken, seen = np.zeros(len(firsts), np.int8), [0, 0], 0
    for groups in _in_even_order(strata, firsts):
        seen += int(sizes[groups].sum())
        left = groups[:-1]  # Training keeps one.
        for split, total in enumerate(totals):
            wanted = round(total * seen / len(ends)) - taken[split]
            midpoints = np.cumsum(sizes[left]) - sizes[left] / 2
            count = max(
                int(np.searchsorted(midpoints, wanted, "right")), wanted > 0 == taken[split]
            )
            chosen, left = left[:count], left[count:]
            fates[chosen] = split + 1
            taken[split] += int(sizes[chosen].sum())
    starts, fates = np.concatenate([[0], ends[:-1]]), fates[group_of]
    held_out = [_spans(starts[fates == fate], ends[fates == fate]) for fate in (1, 2)]
    return _with_rest(held_out, whole.statistics.bytes, fractions)


def _groups(keys: Table) -> NDArray[np.uint64]:
    """For each row the key of its prompt, or else of its content, unless too many have it."""
    groups = np.arange(len(keys), dtype=np.uint64)
    for name in () if is_closed(keys) else ("whole", "prompt"):
        _, which, counts = np.unique(keys[name], return_inverse=True, return_counts=True)
        groups = np.where(is_common(counts, len(keys))[which], groups, keys[name])
    return groups


def _in_even_order(strata: Ends, places: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """Each stratum's groups, so ordered that the first few are spread evenly over their places."""
    order = np.lexsort((places, strata))
    for groups in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        yield groups[np.argsort(np.arange(1, len(groups) + 1) * _GOLDEN % 1, kind="stable")]
