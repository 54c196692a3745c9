"""The training, validation and test splits of a reader's documents."""

import codecs
import hashlib
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import attrs

from lmloom._corpus.pieces import Piece, pieces, utf8
from lmloom._errors import LmloomError, counted
from lmloom._files.sources import Files, Source
from lmloom._interfaces.data import Data, Document
from lmloom._interfaces.example import Example, ExampleData
from lmloom._interfaces.preset import Statistics

SPLITS = ("train", "validation", "test")
SAMPLE_BYTES = 10_000_000


@attrs.frozen
class Survey:
    """What one pass over some files finds. The digest is of their text, not of their names."""

    statistics: Statistics
    digest: str


def survey(data: Data, files: Files) -> Survey:
    digest = hashlib.sha256()
    size = characters = documents = 0
    for text, last in pieces(data.read(files.sources())):
        encoded = utf8(text)
        size, characters, documents = size + len(encoded), characters + len(text), documents + last
        digest.update(encoded + b"%d,%d;" % (len(encoded), last))
    for example in data.examples(files.sources()) if isinstance(data, ExampleData) else ():
        digest.update(ascii((example.texts, example.targets)).encode())
    if not size:
        raise LmloomError(f"there is no text in {files}")
    statistics = Statistics(bytes=size, characters=characters, documents=documents)
    return Survey(statistics, digest.hexdigest())


@attrs.frozen
class Split:
    """The bytes from `start` to `stop` of the documents in some files."""

    name: str
    data: Data
    files: Files
    whole: Survey
    start: int
    stop: int

    @property
    def fingerprint(self) -> str:
        return f"{self.whole.digest}[{self.start}:{self.stop}]"

    def pieces(self) -> Iterator[Piece]:
        documents = _Between(self.data.read(self.files.sources()), self.start, self.stop)
        empty = True
        for piece in pieces(documents):
            empty = False
            yield piece
        if empty:
            found = self.whole.statistics
            raise LmloomError(
                f"{self.files} is too short to split: {counted(found.bytes, 'byte')} in "
                f"{counted(found.documents, 'document')} leave nothing for {self.name}. Give more "
                "text or held-out files, or set data.validation = 0."
            )

    def examples(self) -> list[Example]:
        """Each goes where its text ends."""
        assert isinstance(self.data, ExampleData)
        next(self.pieces())  # An empty split is refused.
        examples = list(self.data.examples(self.files.sources()))
        ends = itertools.accumulate(len(utf8(self.data.text_of(each))) for each in examples)
        return [e for e, end in zip(examples, ends, strict=True) if self.start < end <= self.stop]

    def sample(self) -> Iterator[str]:
        """All of a small split, or pieces from throughout a large one.

        The seed is fixed, so that runs which differ in their own seeds share a tokenizer.
        """
        draw, share = random.Random(0).random, SAMPLE_BYTES / max(self.stop - self.start, 1)
        return (piece.text for piece in self.pieces() if draw() < share)


def find_split(data: Data, name: str, train: Survey | None = None) -> Split | None:
    """The split of that name, if there is one. `train` spares a second pass over `data.train`."""
    wanted = getattr(data, name)
    if name != "train" and isinstance(wanted, Files):
        whole = survey(data, wanted)
        return Split(name, data, wanted, whole, 0, whole.statistics.bytes)
    if not wanted:
        return None
    whole = train or survey(data, data.train)
    validation, test = (
        Fraction(0 if isinstance(cut, Files) else str(cut)) for cut in (data.validation, data.test)
    )
    edges = [
        math.floor(whole.statistics.bytes * f) for f in (0, 1 - validation - test, 1 - test, 1)
    ]
    index = SPLITS.index(name)
    return Split(name, data, data.train, whole, edges[index], edges[index + 1])


class Lines(Data):
    def read(self, sources: Sequence[Source]) -> Iterator[str]:
        for source in sources:
            with source.open() as lines:
                yield from filter(None, map(str.strip, lines))


def unlabelled_split(files: Files) -> Split:
    whole = survey(lines := Lines(train=files), files)
    return Split("unlabelled", lines, files, whole, 0, whole.statistics.bytes)


@attrs.define
class _Between:
    """Documents by byte position. A string goes where it ends; blocks are cut at a character."""

    documents: Iterable[Document]
    start: int
    stop: int
    position: int = 0

    def __iter__(self) -> Iterator[Document]:
        for document in self.documents:
            if isinstance(document, str):
                self.position += len(utf8(document))
                if self.start < self.position <= self.stop:
                    yield document
            else:
                yield self._clip(document)
            if self.position >= self.stop:
                return

    def _clip(self, blocks: Iterable[str]) -> Iterator[str]:
        for block in blocks:
            encoded = utf8(block)
            first, last = (_characters(encoded, e - self.position) for e in (self.start, self.stop))
            self.position += len(encoded)
            yield block[first:last]
            if self.position >= self.stop:
                return


def _characters(encoded: bytes, size: int) -> int:
    """How many whole characters the first `size` bytes hold."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    return len(decoder.decode(encoded[: max(size, 0)], final=size >= len(encoded)))
