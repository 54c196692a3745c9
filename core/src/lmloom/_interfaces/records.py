"""Files of records, read so that each complaint names a file and a line."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import attrs

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.files import Source


@attrs.frozen
class Record:
    """Named values. A name is found in any letter case, and `place` says where they stand."""

    place: str
    fields: Mapping[str, Any]

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Any:
        similar = (v for k, v in self.fields.items() if k.strip().lower() == name.strip().lower())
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
        return [_record(f"{self.place}, {name}[{index}]", item) for index, item in items]

    def fail(self, problem: str) -> NoReturn:
        raise LmloomError(f"{self.place}: {problem}")

    def _checked(self, name: str, wanted: Any, noun: str) -> Any:
        if (value := self.get(name)) is None:
            self.fail(f'"{name}" is missing. {suggest(name, self.fields.keys() - {name})}')
        if not isinstance(value, wanted) or isinstance(value, bool):
            self.fail(f'"{name}" must be {noun}, not {json.dumps(value)[:40]}')
        return value


def records(source: Source, encoding: str | None = "utf-8-sig") -> Iterator[Record]:
    """The objects of a JSON Lines file."""
    with source.open(encoding) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield _parsed(f"{source.name}, line {number}", line)


def _parsed(place: str, line: str) -> Record:
    try:
        return _record(place, json.loads(line))
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too long")
        raise LmloomError(f"{place}: expected a JSON object on each line ({reason})") from None


def _record(place: str, value: object) -> Record:
    if not isinstance(value, dict):
        raise LmloomError(f"{place}: expected a JSON object, not {json.dumps(value)[:40]}")
    return Record(place, value)
