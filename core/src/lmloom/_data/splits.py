"""The training, validation and test splits of a reader's documents."""

import abc
import bisect
import contextlib
import hashlib
import itertools
import operator
import random
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import attrs
import numpy as np
from numpy.typing import NDArray

from lmloom._data.choosing import cut_examples, cut_text
from lmloom._data.chunks import Chunk, chunks, utf8
from lmloom._data.memos import Memo, remembered
from lmloom._data.overlap import Table, text_key
from lmloom._data.scan import Scan, Scans, Watched, changed, reads_files_alone
from lmloom._data.spans import (
    Reading,
    Selection,
    Spans,
    cut_ends,
    cut_shuffled,
    half_of,
    holds,
    size_of,
    without,
)
from lmloom._data.spool import spooled
from lmloom._errors import LmloomError, counted
from lmloom._interfaces.data import Data
from lmloom._interfaces.example import Example, ExampleData
from lmloom._interfaces.source import Files, Source
from lmloom._interfaces.tokenizer import Tokenizer

SPLITS = ("train", "validation", "test")
SAMPLE_BYTES = 10_000_000

_STRETCH = 2048  # bytes of a long document that stay together in a shuffle
_MOST_KEPT = 2**23  # bytes of held-out text

_Part = tuple[tuple[str, int, int], str]
"""The file, the document and the span that some text is in, and that text."""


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
    copies: Spans = attrs.Factory(list)
    """What is left out of the spans, as it is held out elsewhere."""
    repeats: bool = False
    """Whether it keeps its copies of held-out text, as it has little else."""
    beside: Sequence["TextSplit"] = attrs.field(default=(), eq=False, repr=False)
    """Splits of the same files. A pass over this one keeps their text, to spare them their own."""
    _kept: list[_Part] = attrs.field(factory=list, init=False, eq=False, repr=False)

    @property
    def files(self) -> Files:
        return self.whole.files

    @property
    def is_named(self) -> bool:
        """Whether its files are its own, and not those of `train`."""
        return self.name != "train" and isinstance(getattr(self.data, self.name), Files)

    @property
    def size(self) -> int:
        return size_of(without(self.spans, self.copies))

    @property
    def fingerprint(self) -> str:
        own = fingerprint_of(self.whole.digest, self.spans) + "+" * self._joins
        return fingerprint_of(f"{own}-", self.copies) if self.copies else own

    @property
    def _joins(self) -> bool:
        """Whether what it has of one document is one document, so that no cut adds an EOS."""
        is_spread = self.data.held_out_from == "auto" and len(self.spans) > 1
        return is_spread or bool(self.copies)

    def units(self) -> Iterator[Table]:
        return self.whole.units().within(without(self.spans, self.copies))

    def chunks(self) -> Iterator[Chunk]:
        return (chunk for _, chunk in self.chunks_by_file())

    def chunks_by_file(self) -> Iterator[tuple[str, Chunk]]:
        """The pass ends in an error if it has not read the text that the fingerprint is of."""
        empty, key = True, operator.itemgetter(*range(2 if self._joins else 3))
        for (file, *_), parts in itertools.groupby(self._kept or self._read(), lambda p: key(p[0])):
            for chunk in chunks([(text for _, text in parts)]):
                empty = False
                yield file, chunk
        if empty:
            found = self.whole.statistics
            contents = f"{counted(found.bytes, 'byte')} in {counted(found.documents, 'document')}"
            raise too_short(self.files, contents, self.name)

    def _read(self) -> Iterator[_Part]:
        others = [each for each in self.beside if not each._kept and each.size <= _MOST_KEPT]
        sources, start, stop = self._reach([span for s in (self, *others) for span in s.spans])
        reading, own = Reading(*start), Selection(self.spans, self.copies)
        kept: list[tuple[Selection, list[_Part]]] = [(Selection(s.spans, []), []) for s in others]
        file, document = "", -1
        for block in reading.blocks(self.whole.documents(sources)):
            if block.document != document:
                file, document = sources.current, block.document
            for span, text in own.parts(block):
                yield (file, document, span), text
            for selection, parts in kept:
                parts += (((file, document, span), text) for span, text in selection.parts(block))
        if [reading.position, reading.checksum] != [*stop]:
            raise changed(self.files)
        for other, (_, parts) in zip(others, kept, strict=True):
            other._kept[:] = parts

    def _reach(self, spans: Spans) -> tuple[Watched, Sequence[int], Sequence[int]]:
        """The files that have to be read, and the position and checksum before and after them."""
        whole, marks = self.whole, [("", 0, 0), *self.whole.marks]
        if not (spans and reads_files_alone(whole.data)):
            return Watched(whole.sources), marks[0][1:], marks[-1][1:]
        ends = [end for _, end, _ in marks]
        first = bisect.bisect_right(ends, min(spans)[0])
        last = bisect.bisect_left(ends, max(spans)[1])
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
        return itertools.compress(self.whole.examples, self._inside())

    def keys(self) -> Table:
        """Those of its examples."""
        return self.whole.example_keys[self._inside()]

    def _inside(self) -> NDArray[np.bool_]:
        return holds(np.ravel(without(self.spans, self.copies)), self.whole.example_ends)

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
        whole = scans.of(data, files)
        spans = [(0, whole.statistics.bytes)]
    else:
        whole = scans.of(data, data.train)
        spans = _cut(data, whole)[SPLITS.index(name)]
    return TextSplit(name, data, whole, halved(spans, data, name))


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
        return cut_ends(sorted(_file_ends(whole).values()), *fractions)
    if data.held_out_from == "auto":
        cut = cut_examples if isinstance(data, ExampleData) else cut_text
        return cut(whole, _file_ends(whole), fractions)
    if getattr(data, "outputs", None) == "labels":
        return cut_shuffled(whole.example_ends, (e.targets for e in whole.examples), *fractions)
    count = min(max(documents, size // _STRETCH, 20), 100_000)
    ends = whole.example_ends or [size * number // count for number in range(1, count + 1)]
    return cut_shuffled(ends, itertools.repeat(None), *fractions)


def _file_ends(whole: Scan) -> dict[str, int]:
    """A reader that takes in all of its files at once is given them one by one, to measure them."""
    if len(whole.file_ends) == 1 < len(whole.sources):
        with contextlib.suppress(Exception):  # It may need them together, as with aligned files.
            alone = (chunks(whole.data.read([source])) for source in whole.sources)
            ends = [*itertools.accumulate(sum(len(utf8(p.text)) for p in each) for each in alone)]
            if ends[-1] == whole.statistics.bytes:
                return {source.name: end for source, end in zip(whole.sources, ends, strict=True)}
    return whole.file_ends


class Lines(Data):
    def read(self, sources: Sequence[Source]) -> Iterator[str]:
        for source in sources:
            with source.open() as lines:
                yield from filter(None, map(str.strip, lines))


@attrs.frozen
class Unlabelled(TextSplit):
    """The lines of `data.unlabelled`, or its rows if it has the data's own columns."""

    data: ExampleData = attrs.field(kw_only=True)
    banned: frozenset[int] = frozenset()
    """The keys of the texts that are left out, as they are held out."""

    @property
    def fingerprint(self) -> str:
        own = fingerprint_of(self.whole.digest, self.spans)
        banned = hashlib.sha256(ascii(sorted(self.banned)).encode()).hexdigest()[:16]
        return f"{own}-{banned}" if self.banned else own

    def key(self, texts: Sequence[str]) -> int:
        return text_key(texts, self.data.outputs)[0]

    def allows(self, texts: Sequence[str]) -> bool:
        return not self.banned or self.key(texts) not in self.banned

    def texts(self) -> Iterator[Sequence[str]]:
        for source in self.whole.sources:
            lines = ((line,) for line in Lines(train=self.files).read([source]))
            yield from filter(self.allows, self.data.inputs(source) or lines)

    def chunks(self) -> Iterator[Chunk]:
        if self.banned:
            return chunks(map("\n".join, self.texts()))
        return super().chunks()


def unlabelled_split(data: ExampleData, files: Files) -> Unlabelled:
    whole = Scans(hashed=False).of(Lines(train=files), files)
    return Unlabelled("unlabelled", whole, [(0, whole.statistics.bytes)], data=data)
