"""The training, validation and test splits of a reader's documents."""

import abc
import bisect
import contextlib
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import attrs
import numpy as np

from lmloom._data.chunks import Chunk, chunks, utf8
from lmloom._data.memos import Memo, remembered
from lmloom._data.scan import Scan, Scans, Watched, reads_files_alone
from lmloom._data.spans import Selection, Spans, cut_ends, cut_shuffled, half_of
from lmloom._data.spool import spooled
from lmloom._errors import LmloomError, counted
from lmloom._interfaces.data import Data
from lmloom._interfaces.example import Example
from lmloom._interfaces.source import Files, Source
from lmloom._interfaces.tokenizer import Tokenizer

SPLITS = ("train", "validation", "test")
SAMPLE_BYTES = 10_000_000

_STRETCH = 2048  # bytes of a long document that stay together in a shuffle


class Split(abc.ABC):
    """One split of any kind of data."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """In bytes of text."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str: ...

    @abc.abstractmethod
    def passages(self, tokenizer: Tokenizer) -> Iterator[str]:
        """Its documents. A long one comes in chunks."""

    @abc.abstractmethod
    def sample(self, among: int | None = None) -> Iterable[str]:
        """To fit a tokenizer on: its share of a sample from a corpus of `among` bytes."""

    @abc.abstractmethod
    def refuse_if_empty(self) -> None: ...


@attrs.frozen
class TextSplit(Split):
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
        return fingerprint_of(self.whole.digest, self.spans)

    def chunks(self) -> Iterator[Chunk]:
        return (chunk for _, chunk in self.chunks_by_file())

    def chunks_by_file(self) -> Iterator[tuple[str, Chunk]]:
        """The pass ends in an error if it has not read the text that the fingerprint is of."""
        sources, start, stop = self._reach()
        selection, empty = Selection(self.spans, *start), True
        for chunk in chunks(selection.of(self.whole.documents(sources))):
            empty = False
            yield sources.current, chunk
        if [selection.position, selection.checksum] != [*stop]:
            raise LmloomError(
                f"{self.files} changed while it was being read. Try again when nothing is "
                "writing to it, or use a copy."
            )
        if empty:
            found = self.whole.statistics
            contents = f"{counted(found.bytes, 'byte')} in {counted(found.documents, 'document')}"
            raise too_short(self.files, contents, self.name)

    def _reach(self) -> tuple[Watched, Sequence[int], Sequence[int]]:
        """The files that have to be read, and the position and checksum before and after them."""
        whole, marks = self.whole, [("", 0, 0), *self.whole.marks]
        if not (self.spans and reads_files_alone(whole.data)):
            return Watched(whole.sources), marks[0][1:], marks[-1][1:]
        ends = [end for _, end, _ in marks]
        first = bisect.bisect_right(ends, self.spans[0][0])
        last = bisect.bisect_left(ends, self.spans[-1][1])
        names = {file for file, *_ in marks[first : last + 1]}
        sources = Watched(source for source in whole.sources if source.name in names)
        return sources, marks[first - 1][1:], marks[last][1:]

    def passages(self, tokenizer: Tokenizer) -> Iterator[str]:
        return (chunk.text for chunk in self.chunks())

    def refuse_if_empty(self) -> None:
        if all(stop - start <= self.whole.longest for start, stop in self.spans):
            next(self.chunks())

    def examples(self) -> Sequence[Example]:
        self.refuse_if_empty()
        return spooled(self.rows())

    def rows(self) -> Iterator[Example]:
        """The examples, if there are any. Each goes where its text ends."""
        inside = map(Selection(self.spans).holds, self.whole.example_ends)
        return itertools.compress(self.whole.examples, inside)

    def sample(self, among: int | None = None) -> Iterable[str]:
        """All of a small split, or chunks from throughout a large one.

        The seed is fixed, so that runs which differ in their own seeds share a tokenizer.
        """
        draw, share = random.Random(0).random, SAMPLE_BYTES / max(among or self.size, 1)

        def drawn() -> Memo:
            texts = [chunk.text for chunk in self.chunks() if draw() < share]
            return [*map(len, texts)], {"text": np.frombuffer(_wide("".join(texts)), np.uint8)}

        lengths, arrays = remembered(share < 0.5 and (self.fingerprint, share), drawn)
        text = arrays["text"].tobytes().decode(errors="surrogatepass")
        edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [text[start:stop] for start, stop in edges]


def _wide(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def fingerprint_of(digest: str, spans: Spans) -> str:
    listed = ",".join(f"{start}:{stop}" for start, stop in spans)
    return f"{digest}[{hashlib.sha256(listed.encode()).hexdigest()[:16] if spans[1:] else listed}]"


def too_short(files: Files, contents: str, name: str) -> LmloomError:
    return LmloomError(
        f"{files} is too short to split: {contents} leave nothing for {name}. Give more "
        "text or held-out files, or set data.validation = 0."
    )


def text_split(data: Data, name: str, scans: Scans) -> TextSplit:
    if name != "train" and isinstance(files := getattr(data, name), Files):
        split = _all_of(name, scans.of(data, files))
    else:
        whole = scans.of(data, data.train)
        split = TextSplit(name, data, whole, _cut(data, whole)[SPLITS.index(name)])
    return attrs.evolve(split, spans=halved(split.spans, data, name))


def halved(spans: Spans, data: Data, name: str) -> Spans:
    half = data.validation_half if name == "validation" else None
    return half_of(spans, half) if half else spans


def fractions_of(data: Data) -> list[Fraction]:
    """For validation and for test."""
    cuts = data.validation, data.test
    return [Fraction(0 if isinstance(cut, Files) else str(cut)) for cut in cuts]


def _cut(data: Data, whole: Scan) -> list[Spans]:
    size, documents = whole.statistics.bytes, whole.statistics.documents
    fractions = fractions_of(data)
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


def unlabelled_split(files: Files) -> TextSplit:
    return _all_of("unlabelled", Scans().of(Lines(train=files), files))


def _all_of(name: str, whole: Scan) -> TextSplit:
    return TextSplit(name, whole.data, whole, [(0, whole.statistics.bytes)])
