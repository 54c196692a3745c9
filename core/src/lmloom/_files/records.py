"""Files of records, read so that each complaint names a file and a line."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import attrs

from lmloom._errors import LmloomError, suggest
from lmloom._files.delimited import Delimited, folded, missing_column
from lmloom._files.sources import Source


@attrs.frozen
class Record:
    """Named values. A name is found in any letter case, and `place` says where they stand."""

    place: str
    fields: Mapping[str, Any]
    line: int = 0

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Any:
        similar = (v for k, v in self.fields.items() if folded(k) == folded(name))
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
            advice = "" if name in self.fields else f" {suggest(name, self.fields)}"
            self.fail(f'"{name}" is missing.{advice}')
        if not isinstance(value, wanted) or isinstance(value, bool):
            self.fail(f'"{name}" must be {noun}, not {json.dumps(value)[:40]}')
        return value


def records(
    source: Source,
    encoding: str | None = "utf-8-sig",
    *,
    columns: Mapping[str, str] | None = None,
    separator: str | None = None,
    header: bool = True,
    quoted: bool | None = None,
) -> Iterator[Record]:
    """The objects of a JSON Lines file or, given `columns`, the rows of a CSV or TSV file too.

    `columns` has the names that must be there, each with the option that names it. With no
    `header` they are "1", "2" and so on. The `separator`, and whether cells are `quoted`, are
    found out unless they are given.
    """
    if columns and not _is_json(source, encoding):
        table = Delimited.find(source, encoding, columns, separator, header)
        found = _rows(table, columns, table.is_quoted() if quoted is None else quoted)
    else:
        found = _objects(source, encoding)
    for record in found:
        for name, option in (columns or {}).items():
            if name not in record.fields and folded(name) not in map(folded, record.fields):
                others = record.fields.keys() - (columns or {}).keys()
                raise LmloomError(missing_column(record.place, name, option, others))
        yield record


def _is_json(source: Source, encoding: str | None) -> bool:
    with source.open(encoding) as file:
        return source.suffix == ".jsonl" or bool(re.match(r'[\s\[]*{\s*["}]', file.read(2**12)))


def _rows(table: Delimited, columns: Mapping[str, str], quoted: bool) -> Iterator[Record]:
    names, file = [*map(folded, table.names)], table.source.name
    for name in columns:
        if names.count(folded(name)) > 1:
            raise LmloomError(f'{file}, line {table.skipped}: two columns are named "{name}"')
    for line, cells in table.rows(quoted):
        record = Record(f"{file}, line {line}", dict(zip(table.names, cells, strict=False)), line)
        if table.skipped and len(names) > 1 and [*map(folded, cells)] == names:
            record.fail("this is the header again. Remove it.")
        yield record


def _objects(source: Source, encoding: str | None) -> Iterator[Record]:
    with source.open(encoding) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield _parsed(f"{source.name}, line {number}", line, number)


def _parsed(place: str, text: str, line: int) -> Record:
    try:
        return _record(place, json.loads(text), line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too long")
        reason = "not one list of them" if text.lstrip().startswith("[") else reason
        raise LmloomError(f"{place}: expected a JSON object on each line ({reason})") from None


def _record(place: str, value: object, line: int) -> Record:
    if not isinstance(value, dict):
        raise LmloomError(f"{place}: expected a JSON object, not {json.dumps(value)[:40]}")
    return Record(place, value, line)
