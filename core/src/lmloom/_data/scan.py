"""The first pass over some files, which every later pass must agree with."""

import array
import functools
import hashlib
import struct
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from lmloom._config.serialize import identity_of
from lmloom._data.chunks import chunks, utf8
from lmloom._data.landmarks import Landmarks
from lmloom._data.memos import Memo, lasting_stamps, remembered, size_on_disk
from lmloom._data.overlap import (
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
from lmloom._data.spool import spooled
from lmloom._errors import LmloomError
from lmloom._interfaces.data import Data, Document
from lmloom._interfaces.example import Example, ExampleData
from lmloom._interfaces.part import options_of, values_of
from lmloom._interfaces.preset import Statistics
from lmloom._interfaces.source import Files, Source
from lmloom._runtime.console import Console

_SLOW = 10**8  # bytes of files
_KEYS = struct.Struct("=QBQBI")  # a row of KEYS
_UNIT = struct.Struct("=QqIBB?")  # a row of UNIT


@attrs.frozen(kw_only=True, eq=False)
class Scan:
    """What one pass over some files finds. The digest is of their text, not of their names."""

    data: Data
    files: Files
    sources: list[Source]
    statistics: Statistics
    digest: str
    file_ends: dict[str, int]
    """The byte at which each file's text ends, as far as the reader lets that be seen."""
    marks: list[tuple[str, int, int]]
    """Each file, with the position and a checksum at its end, for later passes to compare with."""
    opening: str
    longest: int
    """No document has more bytes, unless it comes as blocks."""
    examples: Sequence[Example] = attrs.field(repr=False)
    """Their files are parsed only here."""
    example_ends: Sequence[int] = attrs.field(repr=False)
    example_keys: Table = attrs.field(repr=False)
    landmarks: Mapping[str, NDArray[np.int64]] = attrs.field(repr=False)
    units: Callable[[], Units] = attrs.field(repr=False)
    """They come from the same pass, unless that was remembered or was not `hashed`."""

    def documents(self, sources: list[Source]) -> Iterable[Document]:
        if reads_files_alone(self.data):
            return (each for source in sources for each in self.data.read_file(source))
        return _documents(self.data, sources, self.examples)

    def serves(self, data: Data, files: Files) -> bool:
        """Whether `data` reads as ours does. A preset may have changed its options since."""
        cuts = dict.fromkeys(("validation", "validation_half", "test"))
        cuts |= {} if isinstance(data, ExampleData) else {"held_out_from": None}
        ours, theirs = (values_of(each) | cuts for each in (self.data, data))
        return type(data) is type(self.data) and ours == theirs and files == self.files


class Watched(list[Source]):
    """Sources that know which of them a reader has come to."""

    current = ""

    def __iter__(self) -> Iterator[Source]:
        for source in super().__iter__():
            self.current = source.name
            yield source


def reads_files_alone(data: Data) -> bool:
    """A subclass that has changed `read` may have left `read_file` behind."""
    reader = next(cls for cls in type(data).__mro__ if "read" in vars(cls))
    return "read_file" in vars(reader)


@attrs.define
class Scans:
    """Scans each set of files once. If `hashed`, the pass also finds the units of running text."""

    hashed: bool = True
    console: Console = attrs.Factory(lambda: Console(False))
    _done: list[Scan] = attrs.Factory(list)

    def of(self, data: Data, files: Files) -> Scan:
        if not (found := next((each for each in self._done if each.serves(data, files)), None)):
            self._done.append(found := self._new(data, files))
        return found

    def _new(self, data: Data, files: Files) -> Scan:
        sources, is_text = files.sources(), not isinstance(data, ExampleData)
        examples, example_ends, keys, rounds, file_ends = _read_examples(data, Watched(sources))
        reader = identity_of(data, without=options_of(Data))
        stamps = is_text and reads_files_alone(data) and reader.source and lasting_stamps(sources)

        hashers: list[TextHasher] = []

        def read(hashed: bool = is_text and self.hashed) -> Memo:
            if (size := size_on_disk(sources)) > _SLOW:
                self.console.say(f"Reading {size / 1e9:.1f} GB of {files}, to fingerprint it")
            hashers[:] = [TextHasher()] if hashed else []
            return _measured(data, Watched(sources), examples, [*hashers])

        @functools.cache
        def units() -> Units:
            if not is_text:
                return example_units(keys, np.asarray(example_ends), rounds)
            with warnings.catch_warnings(action="ignore"):  # The first pass has given them.
                if not hashers and read(hashed=True)[0]["digest"] != facts["digest"]:
                    raise changed(files)
            return hashers[0].finish()

        facts, landmarks = remembered(stamps and ("scan", stamps, reader), read)
        if not facts["statistics"]["bytes"]:
            raise LmloomError(f"there is no text in {files}")
        return Scan(
            **facts | {"statistics": Statistics(**facts["statistics"])},
            data=data,
            files=files,
            sources=sources,
            file_ends=file_ends or {file: end for file, end, _ in facts["marks"]},
            examples=examples,
            example_ends=example_ends,
            example_keys=keys,
            landmarks=landmarks,
            units=units,
        )


def changed(files: Files) -> LmloomError:
    return LmloomError(
        f"{files} changed while it was being read. Try again when nothing is writing to it, or "
        "use a copy."
    )


def _measured(
    data: Data, sources: Watched, examples: Sequence[Example], hashers: list[TextHasher]
) -> Memo:
    digest, marks, opening = hashlib.sha256(), {}, ""
    listeners: list[Landmarks | TextHasher] = [landmarks := Landmarks(), *hashers]
    size = characters = documents = checksum = longest = 0

    def measuring(document: Document) -> Document:
        nonlocal longest
        longest = max(longest, 4 * len(document) if isinstance(document, str) else 4)
        return document

    for text, last in chunks(map(measuring, _documents(data, sources, examples))):
        encoded, opening = utf8(text), opening or text
        size, characters, documents = size + len(encoded), characters + len(text), documents + last
        digest.update(encoded + b"%d,%d;" % (len(encoded), last))
        checksum = zlib.crc32(encoded, checksum) + last
        marks[sources.current] = size, checksum
        for listener in listeners:
            listener.add(encoded, last)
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
    data: Data, sources: Watched
) -> tuple[Sequence[Example], Sequence[int], Table, Table, dict[str, int]]:
    """Any examples, the byte at which each ends, their keys and rounds, and where files end."""
    ends, keys, rounds, file_ends = array.array("q"), bytearray(), bytearray(), {}

    def measured(data: ExampleData) -> Iterator[Example]:
        size = 0
        for example in data.examples(sources):
            own = len(utf8(data.text_of(example)))
            ends.append(size := size + own)
            for key, length in round_keys(example):
                rounds.extend(_UNIT.pack(key, size, own, length, Kind.ROUND, False))
            keys.extend(_KEYS.pack(*keys_of(example, data.outputs)))
            file_ends[example.file or sources.current] = size
            yield example

    examples = spooled(measured(data)) if isinstance(data, ExampleData) else []
    return examples, ends, np.frombuffer(keys, KEYS), np.frombuffer(rounds, UNIT), file_ends


def _documents(
    data: Data, sources: list[Source], examples: Sequence[Example]
) -> Iterable[Document]:
    """A reader of examples may have a `read` of its own, but only a plain cut can use it."""
    is_plain = (data.held_out_from, data.held_out_copies) == ("end", "keep")
    if isinstance(data, ExampleData) and (type(data).read is ExampleData.read or not is_plain):
        return map(data.text_of, examples)
    return data.read(sources)
