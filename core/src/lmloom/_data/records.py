"""Files of records, read so that each complaint names a file and a line or a row."""

import contextlib
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, TextIO

import attrs

from lmloom._data.delimited import Delimited, folded, missing_column
from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.source import LONGEST_RECORD, PARQUET, Source

_JSON = re.compile(r'[\s\[]*{\s*["}]')
_SPREAD = re.compile(r"\s*(\[|{ *\n)")  # an array, or an object over several lines
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()

_BLOCK = 2**16  # characters of JSON at a time
_ROWS = 256  # of a table at a time
_BUFFER = 2**20  # bytes. Without one, Parquet reads a whole group of rows at once.


@attrs.frozen
class Record:
    """Named values. A name is found in any letter case, and `place` says where they stand."""

    place: str
    fields: Mapping[str, Any]
    line: int = 0

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Any:
        """The value of a field, whose name may be in any letter case, or None."""
        similar = (self.fields[key] for key in self.fields if folded(key) == folded(name))
        return self.fields[name] if name in self.fields else next(similar, None)

    def text(self, name: str) -> str:
        """The value of a field that must be a string."""
        value: str = self._checked(name, str, "a string")
        if not value.isascii() and value.encode(errors="replace").decode() != value:
            self.fail(f'"{name}" has half of a surrogate pair')
        return value

    def number(self, name: str) -> float:
        """The value of a field that must be a finite number."""
        value = self._checked(name, int | float, "a number")
        return float(value) if math.isfinite(value) else self.fail(f'"{name}" is {value}')

    def records(self, name: str) -> list["Record"]:
        """The records in a list that this one holds."""
        items = enumerate(self._checked(name, list, "a list"))
        return [_record(f"{self.place}, {name}[{i}]", item, self.line) for i, item in items]

    def fail(self, problem: str) -> NoReturn:
        """Raise an error that names the record's file and line."""
        raise LmloomError(f"{self.place}: {problem}")

    def _checked(self, name: str, wanted: Any, noun: str) -> Any:
        if (value := self.get(name)) is None:
            advice = " It is null." if name in self.fields else f" {suggest(name, self.fields)}"
            self.fail(f'"{name}" is missing.{advice}')
        if not isinstance(value, wanted) or isinstance(value, bool):
            self.fail(f'"{name}" must be {noun}, not {json.dumps(value, default=repr)[:40]}')
        return value


def records(
    source: Source,
    encoding: str | None = "utf-8-sig",
    *,
    columns: Mapping[str, str] | None = None,
    separator: str | None = None,
    header: bool = True,
    quoted: bool | None = None,
    empty_rows: bool = False,
) -> Iterator[Record]:
    """The rows of JSON, Parquet, Arrow or a table in memory or, given `columns`, of CSV or TSV.

    `columns` has the names that must be there, each with the option that names it. With no
    `header` they are "1", "2" and so on. The `separator`, and whether cells are `quoted`, are
    found out unless they are given. A row of empty cells is left out, unless `empty_rows` keeps it.
    """
    if columns and not (source.is_columnar or _is_json(source, encoding)):
        table = Delimited.find(source, encoding, columns, separator, header)
        found = _rows(table, columns, table.is_quoted() if quoted is None else quoted, empty_rows)
    else:
        found = _objects(source, encoding)
    for record in found:
        for name, option in (columns or {}).items():
            if name not in record.fields and folded(name) not in map(folded, record.fields):
                others = record.fields.keys() - (columns or {}).keys()
                raise LmloomError(missing_column(record.place, name, option, others))
        yield record


def column_names(
    source: Source, encoding: str | None = "utf-8-sig", *, having: Iterable[str] = ()
) -> list[str]:
    """The keys of the first of some records, or the names in a header that has all of `having`.

    They are in lower case. Any other file has none, so this tells records from plain text.
    """
    if source.is_columnar:
        first = next(_objects(source, None), None)
        return [*map(folded, first.fields)] if first else []
    columns, is_json = dict.fromkeys(having, ""), _JSON.match(_start(source, encoding))
    with contextlib.suppress(LmloomError):
        if is_json:
            return [*map(folded, next(_objects(source, encoding)).fields)]
        if columns:
            return [*map(folded, Delimited.find(source, encoding, columns, None, True).names)]
    return []


def _start(source: Source, encoding: str | None) -> str:
    with source.open(encoding) as file:
        return file.read(2**12)


def _is_json(source: Source, encoding: str | None) -> bool:
    start = _start(source, encoding)
    named = source.suffix == ".json" and re.search(r"(?m)^ *[\[{]", start)
    return source.suffix == ".jsonl" or bool(named or _JSON.match(start))


def _rows(
    table: Delimited, columns: Mapping[str, str], quoted: bool, empty: bool
) -> Iterator[Record]:
    names, file = [*map(folded, table.names)], table.source.name
    for name in columns:
        if names.count(folded(name)) > 1:
            raise LmloomError(f'{file}, line {table.skipped}: two columns are named "{name}"')
    for line, cells in table.rows(quoted, empty):
        record = Record(f"{file}, line {line}", dict(zip(table.names, cells, strict=False)), line)
        if table.skipped and len(names) > 1 and [*map(folded, cells)] == names:
            record.fail("this is the header again. Remove it.")
        yield record


def _objects(source: Source, encoding: str | None) -> Iterator[Record]:
    if source.is_columnar:
        for number, row in enumerate(_table_rows(source), 1):
            yield _record(f"{source.name}, row {number}", row, number)
        return
    with source.open(encoding) as file:  # only once, as it may be a pipe
        if _SPREAD.match(start := file.read(2**12)):
            for count, (number, value) in enumerate(JsonStream(source.name, file, start), 1):
                yield _record(f"{source.name}, line {number}, record {count}", value, number)
        else:
            head = io.StringIO(start + next(file, ""), newline="\n")
            lines = itertools.chain((line.removeprefix("\ufeff") for line in head), file)
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield _parsed(f"{source.name}, line {number}", line, number)


def _parsed(place: str, text: str, line: int) -> Record:
    try:
        return _record(place, json.loads(text), line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too long")
        raise LmloomError(f"{place}: expected a JSON object on each line ({reason})") from None


def _record(place: str, value: object, line: int) -> Record:
    if not isinstance(value, dict | Mapping):
        raise LmloomError(
            f"{place}: expected a JSON object, not {json.dumps(value, default=repr)[:40]}"
        )
    return Record(place, value, line)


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

    def __iter__(self) -> Iterator[tuple[int, object]]:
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

    def _value(self) -> tuple[int, object]:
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


def _table_rows(source: Source) -> Iterator[object]:
    """The rows of a Parquet or Arrow file, or of a table in memory, a few at a time."""
    if source.table is not None and not hasattr(source.table, "__arrow_c_stream__"):
        yield from source.table
        return
    for columns in _validated(source):
        yield from (_Row(columns, index) for index in range(len(columns.batch)))


def _validated(source: Source) -> Iterator["_Columns"]:
    """Check each batch of rows, as damage that went unnoticed could crash the process."""
    try:
        import pyarrow
    except ModuleNotFoundError:
        raise LmloomError(f"{source.name} needs pyarrow. Run: pip install pyarrow") from None
    done = 0
    try:
        with contextlib.ExitStack() as stack:
            for whole in _batches(source, stack):
                whole.validate(full=True)
                for start in range(0, len(whole), _ROWS):
                    yield _Columns(whole.slice(start, _ROWS))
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
    if re.match(PARQUET, start):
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
