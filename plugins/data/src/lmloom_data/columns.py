"""What the readers of CSV, TSV and JSON Lines share."""

import abc
import itertools
import re
from collections.abc import Iterator, Mapping

import attrs

import lmloom
from lmloom_data.encoding import encoding_option

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")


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

    def records(self, source: lmloom.Source, columns: Mapping[str, str]) -> Iterator[lmloom.Record]:
        """With no header, a column that has no number takes its place among `columns`."""
        stored = {
            name: name if self.header or name.isdecimal() else str(number)
            for number, name in enumerate(columns, 1)
        }
        for record in lmloom.records(
            source,
            self.encoding,
            columns={stored[name]: option for name, option in columns.items()},
            separator=self.separator,
            header=self.header,
            quoted=self.quoted,
        ):
            named = {name: record.get(stored[name]) for name in stored}
            yield record if self.header else attrs.evolve(record, fields=named)

    def inputs(self, source: lmloom.Source) -> Iterator[tuple[str, ...]] | None:
        if not self.is_table(source):
            return None
        return (tuple(map(r.text, self.given)) for r in self.records(source, self.given))

    def is_table(self, source: lmloom.Source) -> bool:
        """By its name, or by a header: our columns' names among others."""
        with source.open(self.encoding) as file:
            first, *later = [*itertools.islice(filter(str.strip, file), 50)] or [""]
        given, every = ({name.casefold() for name in each} for each in (self.given, self.columns))
        titled = any(every <= _cells(line) for line in later)
        return source.suffix in SUFFIXES or given < _cells(first) or titled


def _cells(line: str) -> set[str]:
    between = r"[,:{}]" if line.lstrip().startswith("{") else r"[\t,;|]"
    return {cell.strip(' "\n') for cell in re.split(between, line.casefold())}


def filled(record: lmloom.Record, name: str) -> str:
    text = record.text(name)
    return text if text.strip() else record.fail(f'"{name}" is empty')
