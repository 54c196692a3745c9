"""The first pass over some files, which every later pass must agree with."""

import array
import contextlib
import functools
import hashlib
import itertools
import re
import struct
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

import lmloom
from lmloom_data.cache import Memo, lasting_stamps, remembered, size_on_disk, spooled
from lmloom_data.documents import chunks, utf8
from lmloom_data.hashes import (
    KEYS,
    UNIT,
    Kind,
    Table,
    TextHasher,
    Units,
    example_units,
    keys_of,
    round_keys,
)

_SLOW = 10**8  # bytes of files
_KEYS = struct.Struct("=QBQBI")  # a row of KEYS
_UNIT = struct.Struct("=QqIBB?")  # a row of UNIT

_MOST_LANDMARKS = 2**16  # of each kind
_GUTENBERG = re.compile(rb"\*\*\* ?(START|END) OF TH(?:E|IS) PROJECT GUTENBERG.*")
_LONGEST_LICENCE = 2**15  # bytes


@attrs.frozen(kw_only=True, eq=False)
class Scan:
    """What one pass over some files finds."""

    data: lmloom.Data
    files: lmloom.Files
    sources: list[lmloom.Source]
    statistics: lmloom.Statistics
    digest: str
    """A hash of their text, and not of their names."""
    marks: list[tuple[str, int, int]]
    """Each file, with the position and a checksum at its end, for later passes to compare with."""
    opening: str
    """The first chunk of text."""
    longest: int
    """No document has more bytes, unless it comes as blocks."""
    landmarks: Mapping[str, NDArray[np.int64]] = attrs.field(repr=False)
    examples: Sequence[lmloom.Example] = attrs.field(repr=False)
    """Any examples. Their files are parsed only once."""
    example_ends: Sequence[int] = attrs.field(repr=False)
    example_keys: Table = attrs.field(repr=False)
    example_file_ends: dict[str, int]
    units: Callable[[], Units] = attrs.field(repr=False)
    """Gives the hashes. They take another pass if this one was remembered or was not `hashed`."""

    def file_ends(self) -> dict[str, int]:
        """Find the byte at which each file's text ends, as far as the reader lets that be seen.

        A reader that takes in all of its files at once is given them one by one, to measure them.
        """
        seen = self.example_file_ends or {file: end for file, end, _ in self.marks}
        if len(seen) == 1 < len(self.sources):
            with contextlib.suppress(Exception):  # It may need them together, as aligned files.
                files = (chunks(self.data.read([source])) for source in self.sources)
                sizes = (sum(len(utf8(chunk.text)) for chunk in file) for file in files)
                ends = [*itertools.accumulate(sizes)]
                if ends[-1] == self.statistics.bytes:
                    return dict(zip((source.name for source in self.sources), ends, strict=True))
        return seen


class Watched(list[lmloom.Source]):
    """A list of sources that knows which of them a reader has come to."""

    current = ""

    def __iter__(self) -> Iterator[lmloom.Source]:
        for source in super().__iter__():
            self.current = source.name
            yield source


def has_independent_files(data: lmloom.Data) -> bool:
    """Whether a reader has made that promise, and has not changed `read` since."""
    classes = (vars(cls) for cls in type(data).__mro__)
    nearest = next(own for own in classes if "read" in own or "independent_files" in own)
    return bool(nearest.get("independent_files"))


def documents_in(
    data: lmloom.Data, sources: Watched, examples: Sequence[lmloom.Example]
) -> Iterable[lmloom.Document]:
    """Read some files, or take the text of the `examples` that have been found in them."""
    if isinstance(data, lmloom.ExampleData):
        # It may have a `read` of its own, but only a plain cut can use that.
        is_plain = (data.held_out_from, data.held_out_copies) == ("end", "keep")
        if type(data).read is lmloom.ExampleData.read or not is_plain:
            return map(data.text_of, examples)
    if has_independent_files(data):
        return (document for source in sources for document in data.read([source]))
    return data.read(sources)


def changed(files: lmloom.Files) -> lmloom.LmloomError:
    return lmloom.LmloomError(
        f"{files} changed while it was being read. Try again when nothing is writing to it, or "
        "use a copy."
    )


class Scans:
    """Scans each set of files once. If `hashed`, the pass also finds the units of running text."""

    def __init__(self, console: lmloom.Console, *, hashed: bool) -> None:
        self.console, self.hashed = console, hashed
        self._done: list[Scan] = []

    def of(self, data: lmloom.Data, files: lmloom.Files) -> Scan:
        for scan in self._done:
            if scan.files == files and _reading(scan.data) == _reading(data):
                return scan
        self._done.append(self._new(data, files))
        return self._done[-1]

    def _new(self, data: lmloom.Data, files: lmloom.Files) -> Scan:
        sources, is_text = files.sources(), not isinstance(data, lmloom.ExampleData)
        examples, example_ends, keys, rounds, file_ends = _read_examples(data, Watched(sources))
        hasher = None

        def read(hashed: bool = is_text and self.hashed) -> Memo:
            nonlocal hasher
            if (size := size_on_disk(sources)) > _SLOW:
                self.console.say(f"Reading {size / 1e9:.1f} GB of {files}, to fingerprint it")
            hasher = TextHasher() if hashed else None
            return _measured(data, Watched(sources), examples, hasher)

        @functools.cache
        def units() -> Units:
            if not is_text:
                return example_units(keys, np.asarray(example_ends), rounds)
            with warnings.catch_warnings(action="ignore"):  # The first pass has given them.
                if not hasher and read(hashed=True)[0]["digest"] != facts["digest"]:
                    raise changed(files)
            assert hasher
            return hasher.finish()

        facts, landmarks = remembered(is_text and _question(data, sources), read)
        if not facts["statistics"]["bytes"]:
            raise lmloom.LmloomError(f"there is no text in {files}")
        return Scan(
            **facts | {"statistics": lmloom.Statistics(**facts["statistics"])},
            data=data,
            files=files,
            sources=sources,
            landmarks=landmarks,
            examples=examples,
            example_ends=example_ends,
            example_keys=keys,
            example_file_ends=file_ends,
            units=units,
        )


def _reading(data: lmloom.Data) -> object:
    """All that decides how a reader reads. What it holds out does not."""
    cuts = {"validation", "validation_half", "test"}
    if not isinstance(data, lmloom.ExampleData):
        cuts.add("held_out_from")
    options = attrs.asdict(data, recurse=False, filter=lambda field, _: field.name not in cuts)
    return type(data), options


def _question(data: lmloom.Data, sources: list[lmloom.Source]) -> object:
    """What a scan is remembered under, if it can be. A class needs a plugin to vouch for it."""
    stamps = has_independent_files(data) and lasting_stamps(sources)
    if not stamps or lmloom.as_table(data)["type"].startswith("python:"):
        return None
    common = [field.name for field in attrs.fields(lmloom.Data)]
    return "scan", stamps, lmloom.fingerprint(data, without=common)


def _measured(
    data: lmloom.Data,
    sources: Watched,
    examples: Sequence[lmloom.Example],
    hasher: TextHasher | None,
) -> Memo:
    digest, marks, opening = hashlib.sha256(), {}, ""
    landmarks = _Landmarks()
    size = characters = documents = checksum = longest = 0

    def measuring(document: lmloom.Document) -> lmloom.Document:
        nonlocal longest
        longest = max(longest, 4 * len(document) if isinstance(document, str) else 4)
        return document

    for text, last in chunks(map(measuring, documents_in(data, sources, examples))):
        encoded, opening = utf8(text), opening or text
        size, characters, documents = size + len(encoded), characters + len(text), documents + last
        digest.update(encoded + b"%d,%d;" % (len(encoded), last))
        checksum = zlib.crc32(encoded, checksum) + last
        marks[sources.current] = size, checksum
        landmarks.add(encoded, last)
        if hasher:
            hasher.add(encoded, last)
    for example in examples:
        digest.update(ascii((example.texts, example.targets)).encode())
    facts: dict[str, Any] = {
        "statistics": {"bytes": size, "characters": characters, "documents": documents},
        "digest": digest.hexdigest(),
        "marks": sorted(((file, *mark) for file, mark in marks.items()), key=lambda mark: mark[1]),
        "opening": opening,
        "longest": longest,
    }
    return facts, landmarks.as_arrays([end for _, end, _ in facts["marks"]])


def _read_examples(
    data: lmloom.Data, sources: Watched
) -> tuple[Sequence[lmloom.Example], Sequence[int], Table, Table, dict[str, int]]:
    """Any examples, the byte at which each ends, their keys and rounds, and where files end."""
    ends, keys, rounds, file_ends = array.array("q"), bytearray(), bytearray(), {}

    def measured(data: lmloom.ExampleData) -> Iterator[lmloom.Example]:
        size = 0
        for example in data.examples(sources):
            own = len(utf8(data.text_of(example)))
            size += own
            ends.append(size)
            for key, length in round_keys(example):
                rounds.extend(_UNIT.pack(key, size, own, length, Kind.ROUND, False))
            keys.extend(_KEYS.pack(*keys_of(example, data.outputs)))
            file_ends[example.file or sources.current] = size
            yield example

    examples = spooled(measured(data)) if isinstance(data, lmloom.ExampleData) else []
    return examples, ends, np.frombuffer(keys, KEYS), np.frombuffer(rounds, UNIT), file_ends


class _Thinned:
    """Every place at first, then every second, every fourth and so on, to bound their number."""

    def __init__(self) -> None:
        self.places, self._seen, self._step = array.array("q"), 0, 1

    def extend(self, places: list[int]) -> None:
        self.places.extend(places[(-self._seen - 1) % self._step :: self._step])
        self._seen += len(places)
        while len(self.places) > _MOST_LANDMARKS:
            self.places, self._step = self.places[1::2], 2 * self._step


class _Landmarks:
    """Where a split may cut, at the ends of documents and lines, and the licences to avoid."""

    def __init__(self) -> None:
        self._documents, self._lines = _Thinned(), _Thinned()
        self._markers: list[tuple[bool, int, int]] = []
        self._size, self._tail = 0, b""

    def add(self, text: bytes, last: bool) -> None:
        start, self._size = self._size, self._size + len(text)
        if b"\n" in text:
            breaks = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
            self._lines.extend((breaks + start + 1).tolist())
        if last:
            self._documents.extend([self._size])
        seen = self._tail + text
        if b"PROJECT GUTENBERG" in seen:
            offset = start - len(self._tail)
            for match in _GUTENBERG.finditer(seen):
                begin, end = (offset + at for at in match.span())
                self._markers.append((match[1] == b"START", begin, end))
        self._tail = b"" if last else text[-64:]

    def as_arrays(self, file_ends: list[int]) -> dict[str, NDArray[Any]]:
        return {
            "documents": np.array(self._documents.places, np.int64),
            "lines": np.array(self._lines.places, np.int64),
            "boilerplate": np.array(self._boilerplate(file_ends), np.int64).reshape(-1, 2),
        }

    def _boilerplate(self, file_ends: list[int]) -> list[tuple[int, int]]:
        """What comes before a book's first marker or after its second, within its file."""
        edges, spans = np.array([0, *file_ends]), []
        for number, (opens, begin, end) in enumerate(self._markers):
            file = np.searchsorted(edges, begin, "right")
            if opens:
                spans.append((max(edges[file - 1], begin - _LONGEST_LICENCE // 8), end))
            else:
                following = [at for is_start, at, _ in self._markers[number:][:3] if is_start]
                spans.append((begin, min(edges[file], begin + _LONGEST_LICENCE, *following)))
        return spans
