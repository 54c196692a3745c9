"""One split of a reader's documents: reading it, sampling it, and dividing it for the cache."""

import bisect
import functools
import hashlib
import itertools
import operator
import random
import zlib
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

import lmloom
from lmloom_data import cache
from lmloom_data.cache import Job, Memo, Piece, key_of, remembered
from lmloom_data.documents import (
    Chunk,
    Reading,
    Selection,
    Spans,
    chunks,
    counted,
    fingerprint_of,
    holds,
    size_of,
    utf8,
    without,
)
from lmloom_data.hashes import Table, text_key
from lmloom_data.scans import Scan, Watched, changed, documents_in, has_independent_files
from lmloom_data.tokens import OVERHEAD, encoded, is_open

HELD_OUT = ("validation", "test")
SPLITS = ("train", *HELD_OUT)

_SAMPLE_BYTES = 10_000_000
_MOST_KEPT = 2**23  # bytes of held-out text
_FEW_FILES, _LARGE_FILE = 256, 2**20

_Part = tuple[tuple[str, int, int], str]
"""The file, the document and the span that some text is in, and that text."""

_Input = str | tuple[str, ...]
"""A line, or the texts of a row."""


def too_short(files: lmloom.Files, contents: str, name: str) -> lmloom.LmloomError:
    return lmloom.LmloomError(
        f"{files} is too short to split: {contents} leave nothing for {name}. Give more "
        "text or held-out files, or set data.validation = 0."
    )


@attrs.frozen
class TextSplit:
    """Some spans of the bytes of the documents in some files."""

    name: str
    whole: Scan
    spans: Spans
    is_named: bool = False
    """Whether its files are its own, and not those of `train`."""
    is_auto: bool = False
    """Whether `data.held_out_from` is "auto"."""
    copies: Spans = attrs.Factory(list)
    """What is left out of the spans, as it is held out elsewhere."""
    repeats: bool = False
    """Whether it keeps its copies of held-out text, as it has little else."""
    beside: Sequence["TextSplit"] = attrs.field(default=(), eq=False, repr=False)
    """Splits of the same files. A pass over this one keeps their text, to spare them their own."""
    _kept: list[_Part] = attrs.field(factory=list, init=False, eq=False, repr=False)

    @property
    def files(self) -> lmloom.Files:
        return self.whole.files

    @property
    def size(self) -> int:
        """The number of bytes of its text."""
        return size_of(without(self.spans, self.copies))

    @property
    def fingerprint(self) -> str:
        own = fingerprint_of(self.whole.digest, self.spans) + ("+" if self._joins else "")
        return fingerprint_of(f"{own}-", self.copies) if self.copies else own

    @property
    def _joins(self) -> bool:
        """Whether what it has of one document is one document, so that no cut adds an EOS."""
        return (self.is_auto and len(self.spans) > 1) or bool(self.copies)

    def wholes(self) -> list[tuple[str, int, int]]:
        """List the digest and the size of whatever it is cut from, and how much of that it has."""
        return [(self.whole.digest, self.whole.statistics.bytes, self.size)]

    def units(self) -> Iterator[Table]:
        return self.whole.units().within(without(self.spans, self.copies))

    def examples(self) -> Iterator[lmloom.Example]:
        """Yield the examples, if there are any. Each goes where its text ends."""
        if self.name not in SPLITS:  # It has all of its files.
            return iter(self.whole.examples)
        return itertools.compress(self.whole.examples, self._inside())

    def keys(self) -> Table:
        """Give the keys of its examples."""
        return self.whole.example_keys[self._inside()]

    def _inside(self) -> NDArray[np.bool_]:
        return holds(np.ravel(without(self.spans, self.copies)), self.whole.example_ends)

    def refuse_if_empty(self) -> None:
        if all(stop - start <= self.whole.longest for start, stop in self.spans):
            next(self.chunks())

    def passages(self, tokenizer: lmloom.Tokenizer) -> Iterator[str]:
        return (chunk.text for chunk in self.chunks())

    def sample(self, among: int) -> Iterable[str]:
        """Draw its share of a sample from a corpus of `among` bytes, which is all of a small one.

        The seed is fixed, so that runs which differ in their own seeds share a tokenizer.
        """
        draw, share = random.Random(0).random, _SAMPLE_BYTES / max(among, 1)

        def drawn() -> Memo:
            texts = [chunk.text for chunk in self.chunks() if draw() < share]
            raw = "".join(texts).encode(errors="surrogatepass")
            return [*map(len, texts)], {"text": np.frombuffer(raw, np.uint8)}

        lengths, arrays = remembered(share < 0.5 and (self.fingerprint, share), drawn)
        text = arrays["text"].tobytes().decode(errors="surrogatepass")
        edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [text[start:stop] for start, stop in edges]

    def job(self, tokenizer: lmloom.Tokenizer) -> Job:
        """Plan its tokenising. Edited code shows in a fingerprint, or else in the ids of a text."""
        identity = lmloom.fingerprint(tokenizer), tokenizer.size

        def key(*facts: object, probe: str) -> str:
            return key_of(*facts, identity, [*map(int, tokenizer.tokenize(probe))])

        def pieces() -> Iterator[Piece]:
            inside_word = False
            for piece in self._pieces():
                texts, lasts = [chunk.text for chunk in piece], [chunk.last for chunk in piece]
                raw = utf8("".join(texts))
                digest = hashlib.sha256(np.array([*map(len, texts), *lasts]).data)
                digest.update(raw)
                own = key(digest.hexdigest(), inside_word, probe=texts[0])
                yield Piece(own, len(raw), (texts, lasts, inside_word))
                inside_word = is_open(texts[-1], lasts[-1])

        return Job(
            key=key(self.fingerprint, probe=self.whole.opening),
            split=self.name,
            files=self.files,
            tokenizer=tokenizer,
            size=self.size,
            pieces=pieces,
            convert=functools.partial(encoded, tokenizer),
        )

    def _pieces(self) -> Iterator[list[Chunk]]:
        """A piece ends with its file, so that one more file moves no other's edges.

        Many small files share pieces instead. Their own text says which of them end one.
        """
        piece: list[Chunk] = []
        size, are_few = 0, len(self.whole.sources) <= _FEW_FILES
        for _, own in itertools.groupby(self._chunks_by_file(), operator.itemgetter(0)):
            in_file = 0
            for _, chunk in own:
                if size >= cache.PIECE:
                    yield piece
                    piece, size = [], 0
                piece.append(chunk)
                size, in_file = size + len(chunk.text) + OVERHEAD, in_file + len(chunk.text)
            if are_few or zlib.crc32(utf8(chunk.text)) / 2**32 < in_file / _LARGE_FILE:
                yield piece
                piece, size = [], 0
        if piece:
            yield piece

    def chunks(self) -> Iterator[Chunk]:
        return (chunk for _, chunk in self._chunks_by_file())

    def _chunks_by_file(self) -> Iterator[tuple[str, Chunk]]:
        empty, depth = True, 2 if self._joins else 3
        documents = itertools.groupby(self._kept or self._read(), lambda part: part[0][:depth])
        for place, parts in documents:
            for chunk in chunks([(text for _, text in parts)]):
                empty = False
                yield str(place[0]), chunk
        if empty:
            found = self.whole.statistics
            contents = f"{counted(found.bytes, 'byte')} in {counted(found.documents, 'document')}"
            raise too_short(self.files, contents, self.name)

    def _read(self) -> Iterator[_Part]:
        """The pass ends in an error if it has not read the text that the fingerprint is of."""
        others = [other for other in self.beside if not other._kept and other.size <= _MOST_KEPT]
        sources, start, stop = self._reach([span for s in (self, *others) for span in s.spans])
        reading, own = Reading(*start), Selection(self.spans, self.copies)
        kept: list[tuple[Selection, list[_Part]]] = [(Selection(s.spans, []), []) for s in others]
        file, document = "", -1
        for block in reading.blocks(documents_in(self.whole.data, sources, self.whole.examples)):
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
        if whole.examples or not (spans and has_independent_files(whole.data)):
            return Watched(whole.sources), marks[0][1:], marks[-1][1:]
        ends = [end for _, end, _ in marks]
        first = bisect.bisect_right(ends, min(spans)[0])
        last = bisect.bisect_left(ends, max(spans)[1])
        names = {file for file, *_ in marks[first : last + 1]}
        sources = Watched(source for source in whole.sources if source.name in names)
        return sources, marks[first - 1][1:], marks[last][1:]


class Lines(lmloom.Data):
    """Reads each line that is not blank as a document."""

    def read(self, sources: Sequence[lmloom.Source]) -> Iterator[str]:
        for source in sources:
            with source.open() as lines:
                yield from filter(None, map(str.strip, lines))


@attrs.frozen
class Unlabelled(TextSplit):
    """The lines of `data.unlabelled`, or its rows if it has the `reader`'s own columns."""

    reader: lmloom.ExampleData = attrs.field(kw_only=True)
    banned: frozenset[int] = frozenset()
    """The keys of the texts that are left out, as they are held out."""

    @property
    def fingerprint(self) -> str:
        own = fingerprint_of(self.whole.digest, self.spans)
        banned = hashlib.sha256(ascii(sorted(self.banned)).encode()).hexdigest()[:16]
        return f"{own}-{banned}" if self.banned else own

    def input_keys(self) -> Iterator[int]:
        return (self._key(text) for _, text in self._inputs())

    def chunks(self) -> Iterator[Chunk]:
        if not self.banned:
            return super().chunks()
        return chunks("\n".join(lmloom.Example(text).texts) for _, text in self._inputs())

    def examples_for(self, spec: "lmloom.Spec") -> Iterator[lmloom.Example]:
        """Make each input an example with no targets, as the spec's task would."""
        assert spec.task
        for _ in self.chunks():  # An edited file is refused.
            pass
        for place, text in self._inputs():
            try:
                yield spec.task.example(spec, text)
            except lmloom.LmloomError as error:
                raise lmloom.LmloomError(f"{place}: {error}") from None

    def _inputs(self) -> Iterator[tuple[str, _Input]]:
        """Each line or row that is not banned, after its place."""
        for source in self.whole.sources:
            rows = self.reader.inputs(source)
            unit = "line" if rows is None else "row"
            texts: Iterable[_Input] = map(str.strip, source.lines()) if rows is None else rows
            for number, text in enumerate(texts, 1):
                if text and not (self.banned and self._key(text) in self.banned):
                    yield f"{source.name}, {unit} {number}", text

    def _key(self, text: _Input) -> int:
        return text_key([text] if isinstance(text, str) else text, self.reader.outputs)[0]
