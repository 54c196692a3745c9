"""What is held out: files that are named for a split, and fractions that are like the rest.

Nothing here depends on a run's seed, so that all the runs of a sweep share their held-out data.
"""

import array
import collections
import itertools
import math
import os
import random
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import lmloom
from lmloom_data.documents import Spans, holds, merged, size_of, without
from lmloom_data.hashes import Table, is_closed, is_common
from lmloom_data.scans import Scan

Ends = NDArray[np.int64]
Fractions = Sequence[Fraction]

_MOST_CORPORA = 32
_SMALLEST = 3000  # bytes. A tenth of less is too little to divide, and is cut from the end.
_STRETCH = 2048  # bytes of a long document that stay together in a shuffle
_MOST_DOCUMENTS = 1024  # stretches of them
_GOLDEN = (math.sqrt(5) - 1) / 2
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def named_splits(train: lmloom.Files) -> dict[str, list[str]]:
    """Find the files of a folder or a glob that are named for validation or for test.

    Most files must be named for a split, and not all for the same. So a corpus may have a test.txt
    among many others.
    """
    patterns = train.patterns
    are_folders = len(patterns) > 1 and all(map(os.path.isdir, patterns))
    if not patterns or are_folders or any(map(os.path.isfile, patterns)):
        return {}
    paths = [source.name for source in train.sources()]
    root = Path(os.path.commonpath(paths))
    named = [*filter(None, (_named_split(root, Path(path)) for path in paths))]
    splits: dict[str, list[str]] = {}
    for name, path in dict.fromkeys(named):
        splits.setdefault(name, []).append(path)
    if len(splits) < 2 or 2 * len(named) <= len(paths):
        return {}
    return {name: splits[name] for name in ("validation", "test") if name in splits}


def _named_split(root: Path, path: Path) -> tuple[str, str] | None:
    """Find the split that a file is named for, and the file or the folder that has that name."""
    for part in path.relative_to(root).parts:
        root /= part
        words = _SPLIT_WORDS.keys() & re.findall(r"[a-z]+", part.lower())
        names = {_SPLIT_WORDS[word] for word in words}
        if len(names) == 1:
            return names.pop(), str(root)
    return None


def fractions_of(data: lmloom.Data) -> list[Fraction]:
    """The fractions to cut from `train`, for validation and for test."""
    cuts = data.validation, data.test
    return [Fraction(0 if isinstance(cut, lmloom.Files) else str(cut)) for cut in cuts]


def cut_documents(data: lmloom.Data, whole: Scan) -> list[Spans]:
    """Train, validation and test, as `data.held_out_from` says."""
    size, fractions = whole.statistics.bytes, fractions_of(data)
    if data.held_out_from == "end" or not any(fractions):
        return _cut_ends([size], fractions)
    if data.held_out_from == "each":
        return _cut_ends(sorted(whole.file_ends().values()), fractions)
    if data.held_out_from == "auto":
        return _cut_examples(whole, fractions) if whole.examples else _cut_text(whole, fractions)
    labels: Iterable[Hashable] = itertools.repeat(None)
    if getattr(data, "outputs", None) == "labels":
        labels = (example.targets for example in whole.examples)
    count = min(max(whole.statistics.documents, size // _STRETCH, 20), 100_000)
    ends = whole.example_ends or [size * number // count for number in range(1, count + 1)]
    return _cut_shuffled(ends, labels, fractions)


def cut_ids(data: lmloom.Data, file_ends: Mapping[str, int]) -> list[Spans]:
    """Train, validation and test for files of ids, which have no lines."""
    size, fractions = max(file_ends.values()), fractions_of(data)
    if data.held_out_from == "each":
        return _cut_ends([*file_ends.values()], fractions)
    if data.held_out_from != "auto" or not any(fractions):
        return _cut_ends([size], fractions)
    ends = _corpus_ends(file_ends, size / 256)
    if size < _SMALLEST:
        return _cut_ends(ends, fractions)
    corpora = _corpora(ends, fractions)
    cuts = [_spread(_cells(start, stop), fractions, count, []) for start, stop, count in corpora]
    return _with_rest(cuts, size, fractions)


def _cut_ends(ends: Sequence[int], fractions: Fractions) -> list[Spans]:
    """Train, validation and test, in that order within each of the parts that end at `ends`."""
    validation, test = fractions
    shares = (0, 1 - validation - test, 1 - test, 1)
    parts = [
        [start + math.floor((stop - start) * share) for share in shares]
        for start, stop in itertools.pairwise([0, *ends])
    ]
    return [merged((edges[split], edges[split + 1]) for edges in parts) for split in range(3)]


def _cut_shuffled(
    ends: Sequence[int], labels: Iterable[Hashable], fractions: Fractions
) -> list[Spans]:
    """Train, validation and test, each with its fraction of the parts that have each label.

    What rounding takes from one label goes to the next, and training keeps one part of each.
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
        for split, fraction in enumerate(fractions):
            count = max(min(round(seen * fraction) - taken[split], len(left) - 1), 0)
            left, chosen = np.split(left, [len(left) - count])
            fates[chosen], taken[split] = split + 1, taken[split] + count
    return [
        merged(itertools.compress(itertools.pairwise(itertools.chain([0], ends)), fates == fate))
        for fate in range(3)
    ]


def _cut_text(whole: Scan, fractions: Fractions) -> list[Spans]:
    """Train, validation and test, the last two in stretches from throughout each corpus."""
    size, marks = whole.statistics.bytes, whole.landmarks
    divisible = whole.longest <= 4  # A document that comes as a string goes whole.
    most = size / 256 if divisible else whole.statistics.documents / 10
    ends = _corpus_ends(whole.file_ends(), most)
    if divisible and size < _SMALLEST:
        return _cut_ends(ends, fractions)
    avoided, chosen = merged(marks["boilerplate"].tolist()), []
    for start, stop, count in _corpora(ends, fractions):
        documents, lines = (_between(marks[kind], start, stop) for kind in ("documents", "lines"))
        cuts = [_spread(documents, fractions, _MOST_DOCUMENTS, avoided)]
        if divisible:  # Whole documents if there are enough, or else whole lines if they serve.
            cuts = cuts if len(documents) * sum(fractions) >= 8 else []
            cuts.append(_spread(lines, fractions, count, avoided))
            cuts = [cut for cut in cuts if _is_about(cut, fractions, stop - start)]
        chosen.append(cuts[0] if cuts else _spread(_cells(start, stop), fractions, count, avoided))
    return _with_rest(chosen, size, fractions)


def _series(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _corpus_ends(file_ends: Mapping[str, int], most: float) -> list[int]:
    """Each file is a corpus or, if they are too many, each series of shards or each folder."""
    ordered = sorted(file_ends, key=file_ends.__getitem__)
    names: list[Callable[[str], str]] = [str, _series, os.path.dirname]
    for name_of in names:
        ends = [file_ends[[*files][-1]] for _, files in itertools.groupby(ordered, name_of)]
        if len(ends) <= min(most, _MOST_CORPORA):
            return ends
    return [file_ends[ordered[-1]]]


def _corpora(ends: list[int], fractions: Fractions) -> Iterator[tuple[int, int, int]]:
    """The start and the stop of each corpus, and the number of stretches to hold out of it.

    A larger split has both more stretches and longer ones: 60 of 2 kB, if it has 110 kB.
    """
    stretches = min(max(math.sqrt(ends[-1] * max(fractions) / 32), 20), 256)
    for start, stop in itertools.pairwise([0, *ends]):
        yield start, stop, math.ceil(stretches * (stop - start) / ends[-1])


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
        before = int(draw() * (trained + 1))
        at += before
        for spans, size in zip(cut, sizes, strict=True):
            spans += _spans(starts[at : at + size], stops[at : at + size])
            at += size
        at += trained - before
    return cut


def _spans(starts: Ends, stops: Ends) -> Spans:
    """Merge units that are in order."""
    gaps = np.flatnonzero(starts[1:] != stops[:-1])
    firsts, lasts = np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _with_rest(cuts: list[list[Spans]], size: int, fractions: Fractions) -> list[Spans]:
    """Join what some cuts hold out, and train on the rest. Too little data is cut at its end."""
    validation, test = (merged(itertools.chain(*spans)) for spans in zip(*cuts, strict=True))
    if any(share and not spans for share, spans in zip(fractions, (validation, test), strict=True)):
        return _cut_ends([size], fractions)
    return [without([(0, size)], merged(validation + test)), validation, test]


def _cut_examples(whole: Scan, fractions: Fractions) -> list[Spans]:
    """Train, validation and test, each with its share of the rows of each label and corpus.

    Rows that share a prompt stay together. What rounding takes from one stratum goes to the next.
    """
    ends, keys = np.asarray(whole.example_ends), whole.example_keys
    _, firsts, group_of, sizes = np.unique(
        _groups(keys), return_index=True, return_inverse=True, return_counts=True
    )
    corpora = np.searchsorted(_corpus_ends(whole.file_ends(), len(ends) / 10), ends)
    are_classes = len(np.unique(keys["label"])) <= len(ends) / 2
    labels = keys["label"].astype(np.int64) if are_classes else 0
    strata = (labels * _MOST_CORPORA + corpora)[firsts]
    totals = [max(round(len(ends) * fraction), 1) if fraction else 0 for fraction in fractions]
    fates, taken, seen = np.zeros(len(firsts), np.int8), [0, 0], 0
    for groups in _in_even_order(strata, firsts):
        seen += int(sizes[groups].sum())
        left = groups[:-1]  # Training keeps one.
        for split, total in enumerate(totals):
            wanted = round(total * seen / len(ends)) - taken[split]
            midpoints = np.cumsum(sizes[left]) - sizes[left] / 2
            count = int(np.searchsorted(midpoints, wanted, "right"))
            if wanted > 0 and not taken[split]:
                count = max(count, 1)
            chosen, left = left[:count], left[count:]
            fates[chosen] = split + 1
            taken[split] += int(sizes[chosen].sum())
    starts, fates = np.concatenate([[0], ends[:-1]]), fates[group_of]
    held_out = [_spans(starts[fates == fate], ends[fates == fate]) for fate in (1, 2)]
    return _with_rest([held_out], whole.statistics.bytes, fractions)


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
