"""What the readers of CSV, TSV, JSON and Parquet share."""

import abc
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping

import attrs

import lmloom
from lmloom_data.encoding import encoding_option

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")

_SPACED = re.compile(r"[,;] ")
_SENTENCE = re.compile(r"[A-Z][a-z].*[,;] (I |[a-z])")


@attrs.frozen(kw_only=True)
class Columns(lmloom.ExampleData):
    header: bool = lmloom.option(True, 'Without one, columns go in order, or by "1", "2".')
    separator: str | None = lmloom.option(None, "Between cells; by default the header shows it.")
    quoted: bool | None = lmloom.option(
        None, "Whether quotes may wrap a cell; detected by default."
    )
    encoding: str = encoding_option()

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ValueError("a separator is one character, and no quote or line end")

    @property
    @abc.abstractmethod
    def given(self) -> Mapping[str, str]:
        """The columns that a model reads, each with the option that names it."""

    @property
    def columns(self) -> Mapping[str, str]:
        """Those, and the ones that it learns to predict."""
        return self.given

    def records(
        self, source: lmloom.Source, columns: Mapping[str, str], *, empty_rows: bool = False
    ) -> Iterator[lmloom.Record]:
        """With no header, a column that has no number takes its place among `columns`."""
        stored = {
            name: name if self.header or name.isdecimal() else str(number)
            for number, name in enumerate(columns, 1)
        }
        found = lmloom.records(
            source,
            self.encoding,
            columns={stored[name]: option for name, option in columns.items()},
            separator=self.separator,
            header=self.header,
            quoted=self.quoted,
            empty_rows=empty_rows,
        )
        if self.header:
            yield from found
            return
        for index, record in enumerate(found):
            if index == 0 and (doubt := _doubt(record, columns, stored)):
                warnings.warn(f"{record.place}: {doubt}", stacklevel=1)
            yield attrs.evolve(record, fields={name: record.get(stored[name]) for name in stored})

    def inputs(self, source: lmloom.Source) -> Iterator[tuple[str, ...]] | None:
        if not self.is_table(source):
            return None
        rows = self.records(source, self.given, empty_rows=True)
        return (tuple(map(row.text, self.given)) for row in rows)

    def is_table(self, source: lmloom.Source) -> bool:
        """By its name, or by its columns: all of ours, or the given ones in its first line."""
        names = lmloom.column_names(source, self.encoding, having=self.columns)
        known = source.suffix in SUFFIXES or source.is_columnar
        if known or {name.casefold() for name in self.given} <= set(names):
            return True
        lines = itertools.islice(filter(str.strip, source.lines(self.encoding)), 2)
        return not names and self._is_header(source, *lines)

    def _is_header(self, source: lmloom.Source, first: str = "", second: str | None = None) -> bool:
        """It is no sentence, such as "Text, please", and the next line has its separator too."""
        if len(lmloom.column_names(lmloom.Source(source.name, first), having=self.given)) < 2:
            return False
        if self.separator:
            return True
        if _SENTENCE.match(first) or not set("\t,;|") & set(first) & set(second or first):
            return False
        if _SPACED.search(first) and "\t" not in first:
            warnings.warn(
                f'{source.name}: "{first[:40]}" is taken for a header. If it is one, set '
                'data.separator. For `predict` to read plain lines, set data.field = "".',
                stacklevel=1,
            )
        return True


def _doubt(first: lmloom.Record, columns: Mapping[str, str], stored: Mapping[str, str]) -> str:
    """What the first row of a file without a header says against the way that it is read."""
    cells = [str(first.get(number)).strip().casefold() for number in stored.values()]
    names = [{name.casefold(), option.removeprefix("data.")} for name, option in columns.items()]
    if any(cell in names[-1] and not cell.isdecimal() for cell in cells):
        return "this looks like a header, and is read as a row. Remove data.header = false."
    if (
        cells[0].isdecimal()
        and len(first.fields) > len(cells)
        and stored.keys() != {*stored.values()}
    ):
        option = next(iter(columns.values()))
        return (
            f"column 1 looks like an id, and is read as {option}. Give each column by its number, "
            f'as in {option} = "2".'
        )
    return ""


def filled(record: lmloom.Record, name: str) -> str:
    text = record.text(name)
    return text if text.strip() else record.fail(f'"{name}" is empty')
