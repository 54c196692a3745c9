"""The first pass over some files, which every later pass must agree with."""

import collections
import contextlib
import hashlib
import os
import time
import zlib
from collections.abc import Iterable, Iterator

import attrs

from lmloom._data.chunks import chunks, utf8
from lmloom._data.overlap import Sketch
from lmloom._errors import LmloomError
from lmloom._interfaces.data import Data, Document
from lmloom._interfaces.example import Example, ExampleData
from lmloom._interfaces.part import values_of
from lmloom._interfaces.preset import Statistics
from lmloom._interfaces.source import Files, Source

_COARSEST_CLOCK = 2  # seconds, of a file system
_SCANS: collections.deque[tuple[object, "Scan"]] = collections.deque(maxlen=3)


@attrs.frozen(kw_only=True, eq=False)
class Scan:
    """What one pass over some files finds. The digest is of their text, not of their names."""

    data: Data
    files: Files
    sources: list[Source]
    statistics: Statistics
    digest: str
    checksum: int
    """Cheaper than the digest, for later passes to compare with."""
    file_ends: dict[str, int]
    """The byte at which each file's text ends, as far as the reader lets that be seen."""
    examples: list[Example] = attrs.field(repr=False)
    """Training holds them in memory anyway, so their files are parsed only here."""
    example_ends: list[int] = attrs.field(repr=False)
    sketch: Sketch | None

    def documents(self) -> Iterable[Document]:
        return _documents(self.data, [*self.sources], self.examples)

    def serves(self, data: Data) -> bool:
        """Whether `data` reads as ours does. A preset may have changed its options since."""
        cuts = dict.fromkeys(("validation", "validation_half", "test"))
        ours, theirs = (values_of(each) | cuts for each in (self.data, data))
        return type(data) is type(self.data) and ours == theirs


class _Watched(list[Source]):
    """Sources that know which of them a reader has come to."""

    current = ""

    def __iter__(self) -> Iterator[Source]:
        for source in super().__iter__():
            self.current = source.name
            yield source


def scan(data: Data, files: Files, *, sketched: bool = False) -> Scan:
    """`sketched` also samples running text, so that its overlap with other text can be found.

    The last few of running text are remembered, so that a series of runs reads its corpus once.
    """
    sources = files.sources()
    stamps = [_stamp(source) for source in sources]
    for asked, earlier in list(_SCANS):
        if asked == (stamps, sketched) and earlier.serves(data):
            return attrs.evolve(earlier, data=data, files=files)
    found = _scanned(data, files, sources, sketched)
    if all(stamps) and not found.examples:
        _SCANS.append(((stamps, sketched), found))
    return found


def _stamp(source: Source) -> tuple[object, ...] | None:
    """It changes whenever the file does. A file that has only just been written has none."""
    with contextlib.suppress(OSError):
        stat = os.stat(source.name) if source.text is source.table is None else None
        if stat and time.time() - max(stat.st_mtime, stat.st_ctime) > _COARSEST_CLOCK:
            return source.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return None


def _scanned(data: Data, files: Files, sources: list[Source], sketched: bool) -> Scan:
    digest = hashlib.sha256()
    sketch = Sketch() if sketched and not isinstance(data, ExampleData) else None
    examples, example_ends, file_ends = _read_examples(data, _Watched(sources))
    size = characters = documents = checksum = 0
    for text, last in chunks(_documents(data, watched := _Watched(sources), examples)):
        encoded = utf8(text)
        size, characters, documents = size + len(encoded), characters + len(text), documents + last
        digest.update(encoded + b"%d,%d;" % (len(encoded), last))
        checksum = zlib.crc32(encoded, checksum) + last
        if not examples:
            file_ends[watched.current] = size
        if sketch:
            sketch.add(encoded, last)
    for example in examples:
        digest.update(ascii((example.texts, example.targets)).encode())
    if not size:
        raise LmloomError(f"there is no text in {files}")
    if sketch:
        sketch.flush()
    return Scan(
        data=data,
        files=files,
        sources=sources,
        statistics=Statistics(bytes=size, characters=characters, documents=documents),
        digest=digest.hexdigest(),
        checksum=checksum,
        file_ends=file_ends,
        examples=examples,
        example_ends=example_ends,
        sketch=sketch,
    )


def _read_examples(
    data: Data, sources: _Watched
) -> tuple[list[Example], list[int], dict[str, int]]:
    """Any examples, the byte at which each ends, and the byte at which each file ends."""
    examples, ends, file_ends, size = [], [], {}, 0
    if isinstance(data, ExampleData):
        for example in data.examples(sources):
            size += len(utf8(data.text_of(example)))
            examples.append(example)
            ends.append(size)
            file_ends[example.file or sources.current] = size
    return examples, ends, file_ends


def _documents(data: Data, sources: list[Source], examples: list[Example]) -> Iterable[Document]:
    """A reader of examples may have a `read` of its own, but only a cut at the end can use it."""
    if isinstance(data, ExampleData) and (
        type(data).read is ExampleData.read or data.held_out_from != "end"
    ):
        return map(data.text_of, examples)
    return data.read(sources)
