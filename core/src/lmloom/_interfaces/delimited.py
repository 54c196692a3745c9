"""CSV and TSV as people save them: under a title, with any usual separator, quoted or not."""

import csv
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import attrs

from lmloom._errors import LmloomError, counted, suggest
from lmloom._interfaces.files import Source

_SEPARATORS = ",\t;|"
_TITLE_LINES = 50
_LONGEST_CELL = 2**27


def folded(name: str) -> str:
    return name.strip().casefold()


def missing_column(place: str, name: str, option: str, found: Sequence[str]) -> str:
    return f'{place}: there is no column "{name}". {suggest(name, found)} {option} names it.'


class _Trial(NamedTuple):
    """How far one way of reading gets."""

    line: int
    rows: int
    error: LmloomError | None


@attrs.frozen
class Delimited:
    source: Source
    encoding: str | None
    separator: str
    names: list[str]
    skipped: int  # lines, up to and with the header

    @classmethod
    def find(
        cls,
        source: Source,
        encoding: str | None,
        columns: Mapping[str, str],
        separator: str | None,
        header: bool,
    ) -> Self:
        """The header is the first line that has all of `columns`, with some separator."""
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        with source.open(encoding) as file:
            filled = ((n, line) for n, line in enumerate(file, 1) if line.strip(" \n,\t;"))
            lines = list(itertools.islice(filled, _TITLE_LINES))
        if not lines:
            raise LmloomError(f"{source.name} is empty")
        separators = separator or ("\t" if source.suffix == ".tsv" else "") + _SEPARATORS
        if not header:
            return cls._headless(source, encoding, [line for _, line in lines], separators)
        wanted, nearest = set(map(folded, columns)), (-1, 0, 0, [""])
        for number, line in lines:
            splits = [(_cells(line, each), each) for each in separators]
            for names, each in sorted(splits, key=lambda split: -len(split[0])):
                if wanted <= (found := set(map(folded, names))):
                    return cls(source, encoding, each, names, number)
                if wanted & found or (len(names) > 1 and nearest[1] < 2):
                    nearest = max(nearest, (len(wanted & found), len(names), -number, names))
        number, names = (-nearest[2], nearest[3]) if nearest[2] else (lines[0][0], [lines[0][1]])
        name = next(name for name in columns if folded(name) not in map(folded, names))
        shown = [each.strip()[:30] for each in names[:20]]
        problem = missing_column(f"{source.name}, line {number}", name, columns[name], shown)
        raise LmloomError(f"{problem} See also data.header and data.separator.")

    @classmethod
    def _headless(
        cls, source: Source, encoding: str | None, lines: list[str], separators: str
    ) -> Self:
        """Columns go by number. A tab is no punctuation, so it settles the separator."""
        fitting = [s for s in separators if len(_cells(lines[0], s)) > 1] or [separators[0]]
        if "\t" in fitting:
            fitting = ["\t"]
        steady = [s for s in fitting if len({len(_cells(line, s)) for line in lines}) == 1]
        if len(candidates := steady or fitting) > 1:
            raise LmloomError(
                f"{source.name}: columns could be separated by "
                f"{' or '.join(map(repr, candidates))}. Set data.separator."
            )
        names = [str(n + 1) for n in range(len(_cells(lines[0], candidates[0])))]
        return cls(source, encoding, candidates[0], names, 0)

    def is_quoted(self) -> bool:
        """Whether a quote that opens a cell is syntax. In a TSV it is often just text.

        A way of reading is out if it leaves a row ragged, or swallows rows that the other finds.
        """
        with self.source.open(self.encoding) as file:
            if not any('"' in line for line in file):
                return False
        quoted, plain = self._try(True), self._try(False)
        if quoted.error or plain.error:
            return (not quoted.error, quoted.line) >= (not plain.error, plain.line)
        if quoted.rows != plain.rows or self.separator != "\t":
            return quoted.rows == plain.rows
        with self.source.open(self.encoding) as file:  # A writer quotes all, or doubles a quote.
            lines = enumerate(file, 1)
            return any('""' in line or (n == self.skipped and '"' in line) for n, line in lines)

    def _try(self, quoted: bool) -> _Trial:
        line = rows = 0
        try:
            for number, _ in self.rows(quoted):
                line, rows = number, rows + 1
        except LmloomError as error:
            return _Trial(line, rows, error)
        return _Trial(line, rows, None)

    def rows(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """Each with the line on which it starts. Empty cells past the last name do not count."""
        width = max(index + 1 for index, name in enumerate(self.names) if name.strip())
        with self.source.open(self.encoding) as file:
            reader = csv.reader(
                itertools.islice(file, self.skipped, None),
                delimiter=self.separator,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                skipinitialspace=self.separator != "\t",
                strict=True,
            )
            line = self.skipped + 1
            try:
                for cells in reader:
                    if "".join(cells).strip():
                        if len(cells) < width or "".join(cells[len(self.names) :]).strip():
                            raise csv.Error(
                                f"{counted(len(cells), 'cell')} where there are {width} columns. "
                                f"Quote a cell that holds {self.separator!r}, or set data.separator"
                            )
                        yield line, cells
                    line = self.skipped + reader.line_num + 1
            except csv.Error as error:
                advice = ". If quotes are text here, set data.quoted = false" * (
                    "cell" not in str(error)
                )
                raise LmloomError(f"{self.source.name}, line {line}: {error}{advice}.") from None


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))
