"""The training, validation and test splits of a reader's documents."""

import contextlib
import hashlib
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import attrs

from lmloom._data.chunks import Chunk, chunks, utf8
from lmloom._data.scan import Scan, scan
from lmloom._data.spans import Selection, Spans, cut_ends, cut_shuffled, half_of
from lmloom._errors import LmloomError, counted
from lmloom._interfaces.data import Data
from lmloom._interfaces.example import Example, ExampleData
from lmloom._interfaces.source import Files, Source

SPLITS = ("train", "validation", "test")
SAMPLE_BYTES = 10_000_000

_STRETCH = 2048  # bytes of a long document that stay together in a shuffle


@attrs.frozen
class Split:
    """Some spans of the bytes of the documents in some files."""

    name: str
    data: Data
    whole: Scan
    spans: Spans

    @property
    def files(self) -> Files:
        return self.whole.files

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def fingerprint(self) -> str:
        spans = ",".join(f"{start}:{stop}" for start, stop in self.spans)
        short = hashlib.sha256(spans.encode()).hexdigest()[:16] if self.spans[1:] else spans
        return f"{self.whole.digest}[{short}]"

    def chunks(self) -> Iterator[Chunk]:
        """The pass ends in an error if it has not read the text that the fingerprint is of."""
        selection, empty = Selection(self.spans), True
        for chunk in chunks(selection.of(self.whole.documents())):
            empty = False
            yield chunk
        found = self.whole.statistics
        if (selection.position, selection.checksum) != (found.bytes, self.whole.checksum):
            raise LmloomError(
                f"{self.files} changed while it was being read. Try again when nothing is "
                "writing to it, or use a copy."
            )
        if empty:
            raise LmloomError(
                f"{self.files} is too short to split: {counted(found.bytes, 'byte')} in "
                f"{counted(found.documents, 'document')} leave nothing for {self.name}. Give more "
                "text or held-out files, or set data.validation = 0."
            )

    def examples(self) -> list[Example]:
        next(self.chunks())  # An empty split is refused.
        return list(self.rows())

    def rows(self) -> Iterator[Example]:
        """The examples, if there are any. Each goes where its text ends."""
        inside = map(Selection(self.spans).holds, self.whole.example_ends)
        return itertools.compress(self.whole.examples, inside)

    def sample(self) -> Iterator[str]:
        """All of a small split, or chunks from throughout a large one.

        The seed is fixed, so that runs which differ in their own seeds share a tokenizer.
        """
        draw, share = random.Random(0).random, SAMPLE_BYTES / max(self.size, 1)
        return (chunk.text for chunk in self.chunks() if draw() < share)


def find_split(data: Data, name: str, train: Scan | None = None) -> Split | None:
    """The split of that name, if there is one. `train` spares a second pass over `data.train`."""
    wanted = getattr(data, name)
    if name != "train" and isinstance(wanted, Files):
        split = _all_of(name, scan(data, wanted, sketched=bool(train and train.sketch)))
    elif wanted:
        whole = train or scan(data, data.train)
        split = Split(name, data, whole, _cut(data, whole)[SPLITS.index(name)])
    else:
        return None
    half = data.validation_half if name == "validation" else None
    return attrs.evolve(split, spans=half_of(split.spans, half)) if half else split


def _cut(data: Data, whole: Scan) -> list[Spans]:
    size, documents = whole.statistics.bytes, whole.statistics.documents
    fractions = [
        Fraction(0 if isinstance(cut, Files) else str(cut)) for cut in (data.validation, data.test)
    ]
    if data.held_out_from == "end" or not any(fractions):
        return cut_ends([size], *fractions)
    if data.held_out_from == "each":
        return cut_ends(_file_ends(whole), *fractions)
    if getattr(data, "outputs", None) == "labels":
        return cut_shuffled(whole.example_ends, (e.targets for e in whole.examples), *fractions)
    count = min(max(documents, size // _STRETCH, 20), 100_000)
    ends = whole.example_ends or [size * number // count for number in range(1, count + 1)]
    return cut_shuffled(ends, itertools.repeat(None), *fractions)


def _file_ends(whole: Scan) -> list[int]:
    """A reader that takes in all of its files at once is given them one by one, to measure them."""
    if len(whole.file_ends) == 1 < len(whole.sources):
        with contextlib.suppress(Exception):  # It may need them together, as with aligned files.
            alone = (chunks(whole.data.read([source])) for source in whole.sources)
            ends = [*itertools.accumulate(sum(len(utf8(p.text)) for p in each) for each in alone)]
            if ends[-1] == whole.statistics.bytes:
                return ends
    return sorted(whole.file_ends.values())


class Lines(Data):
    def read(self, sources: Sequence[Source]) -> Iterator[str]:
        for source in sources:
            with source.open() as lines:
                yield from filter(None, map(str.strip, lines))


def unlabelled_split(files: Files) -> Split:
    return _all_of("unlabelled", scan(Lines(train=files), files))


def _all_of(name: str, whole: Scan) -> Split:
    return Split(name, whole.data, whole, [(0, whole.statistics.bytes)])


def find_splits(data: Data | None, corpus: Scan | None = None) -> dict[str, Split]:
    if data is None:
        return {}
    if not (corpus and corpus.serves(data)):
        corpus = scan(data, data.train, sketched=bool(corpus and corpus.sketch))
    splits = {name: split for name in SPLITS if (split := find_split(data, name, corpus))}
    if isinstance(data, ExampleData) and data.unlabelled:
        splits["unlabelled"] = unlabelled_split(data.unlabelled)
    return splits


def fingerprints(splits: Mapping[str, Split]) -> dict[str, str]:
    return {name: split.fingerprint for name, split in splits.items()}
