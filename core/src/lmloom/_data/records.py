"""Files of records, read so that each complaint names a file and a line or a row."""

import contextlib
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import attrs

from lmloom._data import columnar
from lmloom._data.delimited import Delimited, folded, missing_column
from lmloom._data.json_stream import JsonStream
from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.source import Source

_JSON = re.compile(r'[\s\[]*{\s*["}]')
_SPREAD = re.compile(r"\s*(\[|{ *\n)")  # an array, or an object over several lines


@attrs.frozen
class Record:
    """Named values. A name is found in any letter case, and `place` says where they stand."""

    place: str
    fields: Mapping[str, Any]
    line: int = 0

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Any:
        similar = (self.fields[key] for key in self.fields if folded(key) == folded(name))
        return self.fields[name] if name in self.fields else next(similar, None)

    def text(self, name: str) -> str:
        value: str = self._checked(name, str, "a string")
        if not value.isascii() and value.encode(errors="replace").decode() != value:
            self.fail(f'"{name}" has half of a surrogate pair')
        return value

    def number(self, name: str) -> float:
        value = self._checked(name, int | float, "a number")
        return float(value) if math.isfinite(value) else self.fail(f'"{name}" is {value}')

    def records(self, name: str) -> list["Record"]:
        """Those in a list that this one holds."""
        items = enumerate(self._checked(name, list, "a list"))
        return [_record(f"{self.place}, {name}[{i}]", item, self.line) for i, item in items]

    def fail(self, problem: str) -> NoReturn:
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
        return [
            folded(name) for r in itertools.islice(_objects(source, None), 1) for name in r.fields
        ]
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
        for number, row in enumerate(columnar.rows(source), 1):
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
