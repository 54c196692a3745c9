"""Warnings of held-out data that would mislead: it is trained on too, or is unlike the rest."""

import collections
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping

from lmloom._data.chunks import utf8
from lmloom._data.mixture import MixedSplit
from lmloom._data.overlap import shared
from lmloom._data.scan import Scan
from lmloom._data.splits import SPLITS, Lines, Split, TextSplit
from lmloom._interfaces.example import Example, ExampleData
from lmloom._interfaces.source import Files

MOST_OVERLAP = 0.05
FEW_CORPORA = 5


def warn_of_misleading(splits: Mapping[str, Split], *, classes: bool = True) -> None:
    """Each leak gets a warning, but only the first skew does, as one option mends them all.

    `classes` says that any labels are names of classes, and not quantities.
    """
    trained, held_out = _texts(splits["train"]), [splits[n] for n in SPLITS[1:] if n in splits]
    pairs = [(train, split) for each in held_out for split in _texts(each) for train in trained]
    cut = [(train, split) for train, split in pairs if split.whole is train.whole and split.size]
    checks = (_sorted_labels, _missed_corpus) if classes else (_missed_corpus,)
    skews = (check(*pair) for check in checks for pair in cut)
    problems = [problem for pair in pairs for problem in _leaks(*pair, named=len(trained) > 1)]
    for problem in filter(None, [*problems, next(filter(None, skews), None)]):
        warnings.warn(problem, stacklevel=1)


def _texts(split: Split) -> list[TextSplit]:
    parts = split.parts.values() if isinstance(split, MixedSplit) else [split]
    return [part for part in parts if isinstance(part, TextSplit)]


def _leaks(train: TextSplit, split: TextSplit, *, named: bool) -> Iterator[str]:
    theirs = set() if split.whole is train.whole else set(split.whole.sources)
    if same := [source for source in train.whole.sources if source in theirs]:
        yield from (f"{source.name} is in both data.train and data.{split.name}" for source in same)
    elif (share := overlap(train, split)) > MOST_OVERLAP:
        ours, others = (f" from {each.files}" * named for each in (split, train))
        yield (
            f"data.{split.name}{ours} overlaps the training data{others}: about {share:.0%} of its "
            "bytes occur there too, so its scores will be too good. Remove the copies, or hold "
            "out other data."
        )


def overlap(train: TextSplit, split: TextSplit) -> float:
    """The share of a split's bytes that are trained on. Examples must match as a whole."""
    if train.whole.sketch and split.whole.sketch:
        return shared(split.whole.sketch, split.spans, train.whole.sketch, train.spans)
    if not isinstance(data := train.data, ExampleData):
        return 0

    def content(example: Example) -> str:
        return _unspaced(example.texts + (example.targets if data.outputs == "tokens" else ()))

    sizes: collections.Counter[int] = collections.Counter()
    for text in map(content, split.rows()):
        sizes[hash(text)] += len(utf8(text))
    trained = map(hash, itertools.chain(map(content, train.rows()), _unlabelled(data)))
    copies = {each for each in trained if each in sizes}
    return sum(sizes[each] for each in copies) / max(sizes.total(), 1)


def _unlabelled(data: ExampleData) -> Iterator[str]:
    for source in data.unlabelled.sources() if data.unlabelled else ():
        lines = ((line,) for line in Lines(train=data.train).read([source]))
        yield from map(_unspaced, data.inputs(source) or lines)


def _unspaced(texts: Iterable[str]) -> str:
    return "".join("".join(texts).split())


def _sorted_labels(train: TextSplit, split: TextSplit) -> str | None:
    if getattr(train.data, "outputs", None) != "labels":
        return None
    trained, held_out = (_shares(e.targets for e in each.rows()) for each in (train, split))
    if not (trained and held_out):
        return None
    # Rows are sorted if their label changes far less often than it would in a random order.
    examples = train.whole.examples
    changes = sum(one.targets != other.targets for one, other in itertools.pairwise(examples))
    agreement = sum(share**2 for share in _shares(each.targets for each in examples).values())
    by_chance = len(examples) * (1 - agreement)
    is_sorted = changes < by_chance / 2 - 1 and train.data.held_out_from != "shuffled"
    distance = sum(max(share - held_out.get(label, 0), 0) for label, share in trained.items())
    cause = "data.train is sorted by label, and " if is_sorted else ""
    advice = 'Set data.held_out_from = "shuffled" for a stratified split.'
    if unseen := sorted(held_out.keys() - trained.keys()):
        return (
            f'{cause}only the held-out end of data.train has the label "{unseen[0][0]}". {advice}'
        )
    if is_sorted and (distance > 0.2 or (distance > 0.02 and len(held_out) < len(trained))):
        label = max(held_out, key=lambda label: held_out[label] - trained[label])
        return (
            f'{cause}"{label[0]}" is {held_out[label]:.0%} of the {split.name} rows but '
            f"{trained[label]:.0%} of the training rows. {advice}"
        )
    return None


def _shares(labels: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], float]:
    counts = collections.Counter(labels)
    total = counts.total()
    return {label: count / total for label, count in counts.items()}


def _missed_corpus(train: TextSplit, split: TextSplit) -> str | None:
    """Among many files, one that is left out matters only if it is much of the whole."""
    if train.data.held_out_from != "end":
        return None
    first, last, corpus_of = split.spans[0][0], split.spans[-1][1], _corpora(train.whole)
    sizes: collections.Counter[str] = collections.Counter()
    reached, start = set(), 0
    for file, stop in train.whole.file_ends.items():
        sizes[corpus := corpus_of.get(file, file)] += stop - start
        if start < last and first < stop:
            reached.add(corpus)
        start = stop
    for corpus, size in sizes.most_common():
        share = size / start
        if corpus not in reached and share > (0.05 if len(sizes) <= FEW_CORPORA else 1 / 3):
            return (
                f"data.{split.name} is cut from the end of data.train, so it has nothing of "
                f'{corpus}, which is {share:.0%} of the data. Set data.held_out_from = "each" to '
                "cut from each file."
            )
    return None


def _corpora(whole: Scan) -> dict[str, str]:
    """The corpus of each file: its entry in a list, or else its folder, or else its name.

    Folders and files whose names differ only in their numbers are shards of one corpus.
    """
    patterns = whole.files.patterns
    if len(patterns) != 1:
        entries = ((path, Files((path,)).sources()) for path in reversed(patterns))
        return {source.name: str(path) for path, sources in entries for source in sources}
    folders = {source.name: os.path.dirname(source.name) for source in whole.sources}
    names = folders if len(set(folders.values())) > 1 else {name: name for name in folders}
    shards: dict[str, str] = {}
    return {file: shards.setdefault(re.sub(r"\d+", "", name), name) for file, name in names.items()}
