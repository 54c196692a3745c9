"""Results on standard output, for people or as JSON."""

import json
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from lmloom._errors import inert
from lmloom._runtime.jsonl import json_line


def write(text: str) -> None:
    """A file or a pipe gets the text as it is. A terminal gets escapes for control characters, and
    for any others that it cannot show."""
    encoding, text = sys.stdout.encoding or "utf-8", inert(text) if sys.stdout.isatty() else text
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def write_json(value: Any) -> None:
    write(json_line(value))


def write_columns(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
    write(textwrap.indent("".join(lines), indent))


def write_figures(figures: Mapping[str, Any], indent: str = "") -> None:
    """A count of 0 is left out. A table of figures comes last, under its name."""
    tables = {name: value for name, value in figures.items() if isinstance(value, Mapping | list)}
    rows = [
        (name.replace("_", " "), _figure(value))
        for name, value in figures.items()
        if name not in tables and not (isinstance(value, int) and value == 0)
    ]
    write_columns(rows, indent)
    for name, table in tables.items():
        write(f"{indent}{name.replace('_', ' ')}\n")
        if isinstance(table, list):
            write("".join(f"{indent}  {json.dumps(item, ensure_ascii=False)}\n" for item in table))
        else:
            (_write_grid if _is_grid(table) else write_figures)(table, indent + "  ")


def _is_grid(table: Mapping[str, Any]) -> bool:
    """Whether it is rows of single figures, all under the same names."""
    rows = list(table.values())
    if not rows or not all(isinstance(row, Mapping) and [*row] == [*rows[0]] for row in rows):
        return False
    return not any(isinstance(value, Mapping) for row in rows for value in row.values())


def _write_grid(table: Mapping[str, Any], indent: str) -> None:
    rows = [[name, *map(_figure, row.values())] for name, row in table.items()]
    write_columns([["", *next(iter(table.values()))], *rows], indent)


def _figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.4f}" if abs(value) < 1e6 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else "inf" if value is None else str(value)
