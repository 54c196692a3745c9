"""CSV and TSV as people save them: under a title, with any usual separator, quoted or not."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Self

import attrs

from lmloom._errors import LmloomError, counted, suggest
from lmloom._interfaces.source import LONGEST_RECORD, Source

_SEPARATORS = ",\t;|"
_TITLE_LINES = 50
_MARKDOWN_RULE = re.compile(r"[: ]*-[-: ]{2,}")


def folded(name: str) -> str:
    return name.strip().casefold()


def missing_column(place: str, name: str, option: str, found: Collection[str]) -> str:
    advice = f" {suggest(name, found)}" if found else ""
    return f'{place}: there is no column "{name}".{advice} {option} names it.'


@attrs.frozen
class Delimited:
    source: Source
    encoding: str | None
    separator: str
    names: list[str]
    skipped: int  # lines, up to and with the header
    spaced: bool = False  # A space after a separator is layout, and not the start of " blue".

    @classmethod
    def find(
        cls,
        source: Source,
        encoding: str | None,
        columns: Mapping[str, str],
        separator: str | None,
        header: bool,
    ) -> Self:
        """Find the header, which is the first line that has all of `columns`, and the separator."""
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
        with source.open(encoding) as file:
            filled = ((n, line) for n, line in enumerate(file, 1) if line.strip(" \n,\t;"))
            lines = list(itertools.islice(filled, _TITLE_LINES))
        if not lines:
            raise LmloomError(f"{source.name} is empty")
        separators = separator or ("\t" if source.suffix == ".tsv" else "") + _SEPARATORS
        start = "".join(line for _, line in lines)
        if not header:
            if hint := re.match("sep=(.)\n", start):  # for Excel
                table = cls._headless(source, encoding, start[hint.end() :] or start, hint[1])
                return attrs.evolve(table, skipped=lines[0][0])
            return cls._headless(source, encoding, start, separators)
        wanted = set(map(folded, columns))
        tables = [
            cls(source, encoding, mark, _cells(line, mark), number)
            for number, line in lines
            for mark in separators
        ]

        def fitness(table: Delimited) -> tuple[int, bool, int, int]:
            found = wanted.intersection(map(folded, table.names))
            return (
                len(found),
                len(found) > 0 or len(table.names) > 1,
                -table.skipped,
                len(table.names),
            )

        best = max(tables, key=fitness)
        for name in columns:
            if folded(name) not in map(folded, best.names):
                place, shown = f"{source.name}, line {best.skipped}", best.names[:20]
                problem = missing_column(
                    place, name, columns[name], [n.strip()[:30] for n in shown]
                )
                raise LmloomError(f"{problem} See also data.header and data.separator.")
        spaced = _is_spaced(dict(lines)[best.skipped], start, best.separator)
        return attrs.evolve(best, spaced=spaced)

    @classmethod
    def _headless(cls, source: Source, encoding: str | None, start: str, separators: str) -> Self:
        """Describe a table whose columns go by number. A tab in its first line is its separator."""
        widths = {s: [*map(len, csv.reader(io.StringIO(start), delimiter=s))] for s in separators}
        fitting = [s for s in separators if widths[s][0] > 1] or [separators[0]]
        if "\t" in separators and "\t" in start.partition("\n")[0]:
            fitting, widths["\t"] = ["\t"], [start.partition("\n")[0].count("\t") + 1]
        steady = [s for s in fitting if len(set(widths[s])) == 1]
        if len(candidates := steady or fitting) > 1:
            raise LmloomError(
                f"{source.name}: columns could be separated by "
                f"{' or '.join(map(repr, candidates))}. Set data.separator."
            )
        names = [str(n + 1) for n in range(widths[candidates[0]][0])]
        return cls(source, encoding, candidates[0], names, 0, _is_spaced("", start, candidates[0]))

    def is_quoted(self) -> bool:
        """Whether a quote that opens a cell is syntax. Only in a TSV is it often just text."""
        if self.separator != "\t":
            return True
        with self.source.open(self.encoding) as file:
            quoting = {number: '""' in line for number, line in enumerate(file, 1) if '"' in line}
        if self.skipped in quoting or not quoting:
            return bool(quoting)
        plain, quoted = self._count(quoted=False), self._count(quoted=True)
        return quoted is not None if plain is None else quoted == plain and any(quoting.values())

    def _count(self, *, quoted: bool) -> int | None:
        try:
            return sum(1 for _ in self.rows(quoted))
        except LmloomError:
            return None

    def rows(self, quoted: bool, empty: bool = False) -> Iterator[tuple[int, list[str]]]:
        """The rows, each with its first line. Empty cells past the last name do not count.

        Rows of empty cells are left out, unless `empty` keeps them. In a single column, a blank
        line before a row is then one too.
        """
        width = max((index + 1 for index, name in enumerate(self.names) if name.strip()), default=1)
        gaps = empty and width == 1 and not self._is_double_spaced()
        blank: list[int] = []
        for line, cells in self._parsed(quoted):
            if cells == ["```"] and self.skipped > 1:  # It closes a code fence above the header.
                continue
            if not cells and gaps:
                blank.append(line)
            elif "".join(cells).strip() or (empty and len(cells) >= width):
                self._refuse_if_ragged(line, cells, width)
                yield from ((number, [""]) for number in blank)
                blank.clear()
                if not self._is_rule(line, cells):
                    yield line, cells

    def _is_double_spaced(self) -> bool:
        """Whether lines end as Python's csv module ends them in a text file on Windows."""
        with self.source.open(encoding=None) as file:
            return "\r\r\n" in file.read(2**12)

    def _is_rule(self, line: int, cells: list[str]) -> bool:
        """Whether a row is the line that Markdown draws under the header."""
        under = self.separator == "|" and line == self.skipped + 1
        return under and bool(_MARKDOWN_RULE.fullmatch("".join(cells)))

    def _parsed(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        with self.source.open(self.encoding) as file:
            reader = csv.reader(
                itertools.islice(file, self.skipped, None),
                delimiter=self.separator,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                skipinitialspace=self.spaced,
                strict=True,
            )
            line = self.skipped + 1
            try:
                for cells in reader:
                    yield line, cells
                    line = self.skipped + reader.line_num + 1
            except csv.Error as error:
                raise LmloomError(
                    f"{self.source.name}, line {line}: {error}. If quotes are text here, set "
                    "data.quoted = false."
                ) from None

    def _refuse_if_ragged(self, line: int, cells: list[str], width: int) -> None:
        problem = f"{counted(len(cells), 'cell')} for {counted(width, 'column')}"
        if "".join(cells[width:]).strip():
            problem += f". Quote a cell that holds {self.separator!r}, or set data.separator."
        elif len(cells) >= width:
            return
        raise LmloomError(f"{self.source.name}, line {line}: {problem}")


def _is_spaced(header: str, start: str, separator: str) -> bool:
    """Whether a space follows each separator, as one in the header or before a quote shows."""
    mark = re.escape(separator)
    unquoted = re.sub(rf'(?m)(^|{mark})"(?:[^"]|"")*+"', r"\1", start)
    return separator != "\t" and (f"{separator} " in header or f'{separator} "' in unquoted)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))
