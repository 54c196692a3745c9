"""Files of records, read so that each complaint names a file and a line or a row."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, TextIO

import attrs

from lmloom import LmloomError, Record, Source
from lmloom_data.delimited import LONGEST_RECORD, Delimited, folded, missing_column

_JSON = re.compile(r'[\s\[]*{\s*["}]')
_SPREAD = re.compile(r"\s*(\[|{ *\n)")  # an array, or an object over several lines
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()

_BLOCK = 2**16  # characters of JSON at a time
_ROWS = 256  # of a table at a time
_BUFFER = 2**20  # bytes. Without one, Parquet reads a whole group of rows at once.


def records(
    source: Source,
    encoding: str | None,
    columns: Mapping[str, str] | None = None,
    *,
    empty_rows: bool = False,
    **layout: Any,
) -> Iterator[Record]:
    """Do the work of `lmloom.records`. The `layout` is its `separator`, `header` and `quoted`."""
    columns = columns or {}
    if columns and not (source.is_columnar or _is_json(source, encoding)):
        found = Delimited.find(source, encoding, columns, **layout).records(columns, empty_rows)
    else:
        found = _objects(source, encoding)
    for record in found:
        for name, option in columns.items():
            if name not in record.fields and folded(name) not in map(folded, record.fields):
                record.fail(missing_column(name, option, record.fields.keys() - columns.keys()))
        yield record


def column_names(source: Source, encoding: str | None, having: Iterable[str] = ()) -> list[str]:
    """Do the work of `lmloom.column_names`."""
    if source.is_columnar:
        first = next(_objects(source, None), None)
        return [*map(folded, first.fields)] if first else []
    columns, is_json = dict.fromkeys(having, ""), _JSON.match(_start(source, encoding))
    with contextlib.suppress(LmloomError):
        if is_json:
            return [*map(folded, next(_objects(source, encoding)).fields)]
        if columns:
            return [*map(folded, Delimited.find(source, encoding, columns).names)]
    return []


def _start(source: Source, encoding: str | None) -> str:
    with source.open(encoding) as file:
        return file.read(2**12)


def _is_json(source: Source, encoding: str | None) -> bool:
    start = _start(source, encoding)
    named = source.suffix == ".json" and re.search(r"(?m)^ *[\[{]", start)
    return source.suffix == ".jsonl" or bool(named or _JSON.match(start))


def _objects(source: Source, encoding: str | None) -> Iterator[Record]:
    if source.is_columnar:
        for number, row in enumerate(_table_rows(source), 1):
            yield Record(f"{source.name}, row {number}", row, number)
        return
    with source.open(encoding) as file:  # only once, as it may be a pipe
        if _SPREAD.match(start := file.read(2**12)):
            for count, (number, value) in enumerate(JsonStream(source.name, file, start), 1):
                yield Record(f"{source.name}, line {number}, record {count}", value, number)
        else:
            head = io.StringIO(start + next(file, ""), newline="\n")
            lines = itertools.chain((line.removeprefix("\ufeff") for line in head), file)
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield _parsed(f"{source.name}, line {number}", line, number)


def _parsed(place: str, text: str, line: int) -> Record:
    try:
        return Record(place, json.loads(text), line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too long")
        raise LmloomError(f"{place}: expected a JSON object on each line ({reason})") from None


@attrs.define
class JsonStream:
    """JSON that is not laid out a record to a line, read one record at a time.

    `text[at:]` has been read from the file and is yet to be parsed. It starts on `line`.
    """

    name: str
    file: TextIO
    text: str = ""
    at: int = 0
    line: int = 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """The items of each array, and any value outside one, with the line on which it starts."""
        while self._peek():
            if not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    self._fail('expected "," or "]"' if self._peek() else "it ends too soon")

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:  # Perhaps the rest is still to be read.
                if len(self.text) - self.at > LONGEST_RECORD:
                    self._fail(f"a record is broken, or has over {LONGEST_RECORD:,} characters")
                if not self._read():
                    self._advance(error.pos)
                    self._fail(error.msg.removesuffix(" at"))
            except (ValueError, RecursionError):
                self._fail("too deep or too long")
            else:
                line = self.line
                self._advance(end)
                return line, value

    def _peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while space := _SPACE.match(self.text, self.at):
            self._advance(space.end())
            if self.at < len(self.text) or not self._read():
                break
        return self.text[self.at : self.at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        if found:
            self.at += 1
        return found

    def _read(self) -> bool:
        """Double what is held, so that a long record is parsed only a few times."""
        if more := self.file.read(max(_BLOCK, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _fail(self, reason: str) -> NoReturn:
        raise LmloomError(f"{self.name}, line {self.line}: this is not valid JSON ({reason})")


def _table_rows(source: Source) -> Iterator[Any]:
    """The rows of a Parquet or Arrow file, or of a table in memory, a few at a time."""
    if source.table is not None and not hasattr(source.table, "__arrow_c_stream__"):
        yield from source.table
        return
    import pyarrow

    done = 0
    try:
        with contextlib.ExitStack() as stack:
            for whole in _batches(source, stack):
                whole.validate(full=True)  # Unnoticed damage could crash the process.
                for start in range(0, len(whole), _ROWS):
                    columns = _Columns(whole.slice(start, _ROWS))
                    yield from (_Row(columns, index) for index in range(len(columns.batch)))
                done += len(whole)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise LmloomError(f"cannot read {source.name} from row {done + 1:,}: {reason}") from None


def _batches(source: Source, stack: contextlib.ExitStack) -> Any:
    import pyarrow
    from pyarrow import ipc, parquet

    if source.table is not None:
        return stack.enter_context(pyarrow.RecordBatchReader.from_stream(source.table))
    file = stack.enter_context(pyarrow.OSFile(source.name))
    start = file.read(8)
    file.seek(0)
    if start.startswith(b"PAR1"):
        options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
        return parquet.ParquetFile(file, **options).iter_batches(_ROWS, use_threads=False)
    if start.startswith(b"ARROW1"):
        reader = ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return ipc.open_stream(file)


class _Columns(dict[str, list[Any]]):
    """A column becomes Python's values only if it is asked for."""

    def __init__(self, batch: Any) -> None:
        self.batch, self.places = batch, {name: i for i, name in enumerate(batch.schema.names)}

    def __missing__(self, name: str) -> list[Any]:
        return self.setdefault(name, self.batch.column(self.places[name]).to_pylist())


class _Row(Mapping[str, Any]):
    def __init__(self, columns: _Columns, index: int) -> None:
        self._columns, self._index = columns, index

    def __getitem__(self, name: str) -> Any:
        return self._columns[name][self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.places)

    def __len__(self) -> int:
        return len(self._columns.places)
