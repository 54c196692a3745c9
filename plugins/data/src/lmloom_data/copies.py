"""Takes whatever is held out, and all copies of it, out of the training data.

The held-out data stays as it is, so its figures are of just the text that was named or cut.
"""

import collections
import contextlib
import filecmp
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

import lmloom
from lmloom_data.cache import Memo, lasting_stamps, remembered
from lmloom_data.documents import Spans, merged, size_of, without
from lmloom_data.hashes import (
    OFTEN,
    SHINGLE,
    SHORT,
    TOY,
    Kind,
    Table,
    hash_limit,
    is_closed,
    is_natural,
)
from lmloom_data.splits import TextSplit, Unlabelled
from lmloom_data.token_files import TokenFiles

_MOST_PROBES = 2**19  # units of held-out data in memory at once
_WAY_OUT = 'Hold out other data, or set data.held_out_copies = "keep" to train on it all the same.'


def without_held_out_files(
    data: lmloom.Data, readers: Mapping[str, lmloom.Data]
) -> dict[str, lmloom.Data]:
    """Take each file that `data` or its `readers` hold out, or a copy, out of every reader."""
    named = [
        files for table in (data, *readers.values()) for files in (table.validation, table.test)
    ]
    held_out = [
        path for files in named if isinstance(files, lmloom.Files) for path in _paths(files)
    ]
    if not held_out or data.held_out_copies == "keep":
        return dict(readers)
    return {name: _apart(reader, held_out) for name, reader in readers.items()}


def _paths(files: lmloom.Files) -> list[str]:
    try:
        return [source.name for source in files.sources()] if files.patterns else []
    except lmloom.LmloomError:  # Whatever reads them will say what is wrong.
        return []


def _apart(data: lmloom.Data, held_out: list[str]) -> lmloom.Data:
    """Only files of one size are compared, and only as far as their first difference."""
    by_size = collections.defaultdict(list)
    for path in held_out:
        by_size[os.path.getsize(path)].append(path)
    paths, same, equal = _paths(data.train), set(), set()
    for path in paths:
        for other in by_size.get(os.path.getsize(path), ()):
            with contextlib.suppress(OSError):
                if os.path.samefile(path, other):
                    same.add(path)
                elif filecmp.cmp(path, other, shallow=False):
                    equal.add(path)
    # One side of some aligned files may be a copy alone, and toy text may be all that there is.
    is_all = len(same | equal) == len(paths) and not isinstance(data, TokenFiles)
    names = same if is_all or isinstance(data, lmloom.ExampleData) else same | equal
    if paths and len(names) == len(paths):
        raise lmloom.LmloomError(f"all of {data.train} is held out, so nothing is left. {_WAY_OUT}")
    return attrs.evolve(data, train=attrs.evolve(data.train, without=data.train.without | names))


def without_copies(split: TextSplit, held_out: Sequence[TextSplit]) -> TextSplit:
    """Take all that it has in common with some others out of a split to train on."""
    if not (held_out and split.size):
        return split
    fingerprints = [side.fingerprint for side in (split, *held_out)]
    question = lasting_stamps(split.whole.sources) and ("copies in any case", fingerprints)
    repeats, arrays = remembered(question, lambda: _copies(split, held_out))
    copies = merged(arrays["copies"].tolist())
    left = size_of(without(split.spans, copies)) / split.size
    if repeats and left < 1 / 5:  # It is a few texts over and over, as a toy corpus is.
        return attrs.evolve(split, repeats=True)
    if left < 1 / 50:
        raise lmloom.LmloomError(f"{split.files} is all a copy of the held-out data. {_WAY_OUT}")
    return attrs.evolve(split, copies=copies)


def without_held_out_texts(split: Unlabelled, held_out: Sequence[TextSplit]) -> Unlabelled:
    """Ban the unlabelled texts that are held out, as examples or as prompts."""
    known: set[int] = set()
    for keys in (side.keys() for side in held_out):
        known.update(keys["whole"].tolist(), keys["prompt"][keys["prompt_length"] > 0].tolist())
    return attrs.evolve(split, banned=frozenset(known.intersection(split.input_keys())))


class _Probes:
    """Some distinct units of held-out data, to look for."""

    def __init__(self, blocks: list[Table]) -> None:
        units = np.concatenate(blocks)
        self.hashes, firsts, self.counts = np.unique(
            units["hash"], return_index=True, return_counts=True
        )
        self.units = units[firsts]
        self._mask = np.uint64(2 ** (16 * len(firsts)).bit_length() - 1)
        self._possible = np.zeros(int(self._mask) + 1, bool)  # It spares most of the searches.
        self._possible[self.hashes & self._mask] = True

    def find(self, units: Table) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Which of some units match, and the probe that each of those matches."""
        rows = np.flatnonzero(self._possible[units["hash"] & self._mask])
        probes = np.searchsorted(self.hashes, units["hash"][rows]) % len(self.hashes)
        same = self.hashes[probes] == units["hash"][rows]
        return rows[same], probes[same]


def _probes(blocks: Iterable[Table]) -> Iterator[_Probes]:
    waiting: list[Table] = []
    for block in blocks:
        waiting.append(block[~block["refrain"]])
        if sum(map(len, waiting)) > _MOST_PROBES:
            yield _Probes(waiting)
            waiting = []
    if any(map(len, waiting)):
        yield _Probes(waiting)


def _copies(split: TextSplit, held_out: Sequence[TextSplit]) -> Memo:
    """Whether what a split has of the others recurs in it, and the spans in which it lies."""
    limit = min(hash_limit(side.whole.statistics.bytes) for side in (split, *held_out))

    def units(side: TextSplit) -> Iterator[Table]:
        for block in side.units():
            yield block.compress((block["kind"] != Kind.SHINGLE) | (block["hash"] < limit))

    keys, spans, matches, distinct = split.keys(), [], 0, 0
    closed = len(keys) > 0 and is_closed(keys)
    for probes in (probes for side in held_out for probes in _probes(units(side))):
        counts = np.zeros(len(probes.hashes), np.int64)
        for block in units(split):
            np.add.at(counts, probes.find(block)[1], 1)
        leaks = (counts > 0) & ~is_natural(probes.units, probes.counts, counts, len(keys))
        if closed:
            leaks &= probes.units["length"] >= TOY
        matches, distinct = matches + counts[leaks].sum(), distinct + leaks.sum()
        for block in units(split) if leaks.any() else ():
            rows, found = probes.find(block)
            spans += _extents(block, rows[leaks[found]])
    copies = (
        merged(spans) if len(keys) else _widened(spans, [end for _, end, _ in split.whole.marks])
    )
    return bool(matches >= OFTEN * distinct), {"copies": np.array(copies, np.int64)}


def _extents(units: Table, rows: NDArray[np.intp]) -> Spans:
    """The spans of some units. What lies between neighbouring shingles of a copy is copied too."""
    stops, is_shingle = units["stop"][rows], units["kind"][rows] == Kind.SHINGLE
    starts = stops - units["size"][rows]
    follows = (np.diff(rows) == 1) & is_shingle[1:] & is_shingle[:-1]
    follows &= starts[1:] - stops[:-1] < 16 * SHINGLE
    starts[1:] = np.where(follows, np.minimum(starts[1:], stops[:-1]), starts[1:])
    return merged(zip(starts.tolist(), stops.tolist(), strict=True))


def _widened(copies: Spans, file_ends: Iterable[int]) -> Spans:
    """Add the short lines between copies, and the rest of any file that is nearly all a copy."""
    copies = merged(copies, across=2 * SHORT)
    edges = np.array([0, *sorted(file_ends)])
    sizes = np.array([stop - start for start, stop in copies], np.int64)
    before = np.column_stack([np.cumsum(sizes) - sizes, np.cumsum(sizes)]).ravel()
    copied = np.diff(np.interp(edges, np.ravel(copies), before)) if copies else 0
    rest = np.diff(edges) - copied
    files = np.flatnonzero(rest <= np.minimum(0.1 * np.diff(edges), 2 * SHINGLE))
    return merged([*copies, *zip(edges[files].tolist(), edges[files + 1].tolist(), strict=True)])
