"""CSV and TSV as people save them: under a title, with any usual separator, quoted or not."""

import csv
import difflib
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Self

import attrs

from lmloom import LmloomError, Record, Source
from lmloom_data.documents import counted

LONGEST_RECORD = 2**26  # characters
TITLE_LINES = 50  # that may stand above a header

_SEPARATORS = ",\t;|"
_MARKDOWN_RULE = re.compile(r"[: ]*-[-: ]{2,}")

_Head = tuple[int, str, list[str]]
"""What may be the header: the number of a line, a separator, and the names between those."""


def folded(name: str) -> str:
    return name.strip().casefold()


def missing_column(name: str, option: str, found: Collection[str]) -> str:
    advice = f" Choose from: {', '.join(sorted({*found}))}." if found else ""
    if nearest := difflib.get_close_matches(name.lower(), found, n=1):
        advice = f' Did you mean "{nearest[0]}"?'
    return f'there is no column "{name}".{advice} {option} names it.'


@attrs.frozen
class Delimited:
    source: Source
    encoding: str | None
    separator: str
    names: list[str]
    skipped: int  # lines, up to and with the header
    spaced: bool  # A space after a separator is layout, and not the start of " blue".
    quoted: bool | None

    @classmethod
    def find(
        cls,
        source: Source,
        encoding: str | None,
        columns: Mapping[str, str],
        separator: str | None = None,
        header: bool = True,
        quoted: bool | None = None,
    ) -> Self:
        """Find the header, which is the first line that has all of `columns`, and the separator."""
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
        with source.open(encoding) as file:
            filled = ((n, line) for n, line in enumerate(file, 1) if line.strip(" \n,\t;"))
            lines = list(itertools.islice(filled, TITLE_LINES))
        if not lines:
            raise LmloomError(f"{source.name} is empty")
        separators = separator or ("\t" if source.suffix == ".tsv" else "") + _SEPARATORS
        start = "".join(line for _, line in lines)
        if header:
            heads = ((n, mark, _cells(line, mark)) for n, line in lines for mark in separators)
            skipped, mark, names = _likeliest_header(source, heads, columns)
            spaced = _is_spaced(dict(lines)[skipped], start, mark)
            return cls(source, encoding, mark, names, skipped, spaced, quoted)
        skipped = 0
        if hint := re.match("sep=(.)\n", start):  # for Excel
            start, separators, skipped = start[hint.end() :] or start, hint[1], lines[0][0]
        mark, width = _layout_without_header(source, start, separators)
        names = [str(number + 1) for number in range(width)]
        return cls(source, encoding, mark, names, skipped, _is_spaced("", start, mark), quoted)

    def records(self, columns: Mapping[str, str], empty_rows: bool) -> Iterator[Record]:
        quoted = self._is_quoted() if self.quoted is None else self.quoted
        names, file = [*map(folded, self.names)], self.source.name
        for name in columns:
            if names.count(folded(name)) > 1:
                raise LmloomError(f'{file}, line {self.skipped}: two columns are named "{name}"')
        for line, cells in self._rows(quoted, empty_rows):
            fields = dict(zip(self.names, cells, strict=False))
            record = Record(f"{file}, line {line}", fields, line)
            if self.skipped and len(names) > 1 and [*map(folded, cells)] == names:
                record.fail("this is the header again. Remove it.")
            yield record

    def _is_quoted(self) -> bool:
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
            return sum(1 for _ in self._rows(quoted))
        except LmloomError:
            return None

    def _rows(self, quoted: bool, empty: bool = False) -> Iterator[tuple[int, list[str]]]:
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


def _likeliest_header(source: Source, heads: Iterable[_Head], columns: Mapping[str, str]) -> _Head:
    wanted = set(map(folded, columns))

    def fitness(head: _Head) -> tuple[int, bool, int, int]:
        line, _, names = head
        found = wanted.intersection(map(folded, names))
        return len(found), len(found) > 0 or len(names) > 1, -line, len(names)

    line, separator, names = max(heads, key=fitness)
    for name, option in columns.items():
        if folded(name) not in map(folded, names):
            problem = missing_column(name, option, [cell.strip()[:30] for cell in names[:20]])
            raise LmloomError(
                f"{source.name}, line {line}: {problem} See also data.header and data.separator."
            )
    return line, separator, names


def _layout_without_header(source: Source, start: str, separators: str) -> tuple[str, int]:
    """Find the separator and the number of columns. A tab in the first line is the separator."""
    first = start.partition("\n")[0]
    if "\t" in separators and "\t" in first:
        return "\t", first.count("\t") + 1
    widths = {s: [*map(len, csv.reader(io.StringIO(start), delimiter=s))] for s in separators}
    fitting = [s for s in separators if widths[s][0] > 1] or [separators[0]]
    candidates = [s for s in fitting if len(set(widths[s])) == 1] or fitting
    if len(candidates) > 1:
        raise LmloomError(
            f"{source.name}: columns could be separated by "
            f"{' or '.join(map(repr, candidates))}. Set data.separator."
        )
    return candidates[0], widths[candidates[0]][0]


def _is_spaced(header: str, start: str, separator: str) -> bool:
    """Whether a space follows each separator, as one in the header or before a quote shows."""
    mark = re.escape(separator)
    unquoted = re.sub(rf'(?m)(^|{mark})"(?:[^"]|"")*+"', r"\1", start)
    return separator != "\t" and (f"{separator} " in header or f'{separator} "' in unquoted)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))
