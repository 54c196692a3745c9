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
    header: bool = lmloom.option(True, 'Without one, the columns are "1", "2" and so on.')
    separator: str | None = lmloom.option(None, "Between cells; by default the header shows it.")
    quoted: bool | None = lmloom.option(None, "Whether quotes may wrap a cell; by default as fits.")
    encoding: str = encoding_option()

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ValueError("a separator is one character, and no quote or line end")

    @property
    @abc.abstractmethod
    def given(self) -> Mapping[str, str]:
        """The columns that a model reads, each with the option that names it."""

    def records(self, source: lmloom.Source, columns: Mapping[str, str]) -> Iterator[lmloom.Record]:
        form = {"separator": self.separator, "header": self.header, "quoted": self.quoted}
        return lmloom.records(source, self.encoding, columns=columns, **form)  # type: ignore[arg-type]

    def inputs(self, source: lmloom.Source) -> Iterator[tuple[str, ...]] | None:
        if not self.is_table(source):
            return None
        return (tuple(map(r.text, self.given)) for r in self.records(source, self.given))

    def is_table(self, source: lmloom.Source) -> bool:
        """By its name, or by an early line that has our columns' names among others."""
        wanted = {name.casefold() for name in self.given}
        with source.open(self.encoding) as file:
            lines = (re.split(r"[\t,;|:{}]", line) for line in itertools.islice(file, 20))
            cells = ({cell.strip(' "\n').casefold() for cell in line} for line in lines)
            return source.suffix in SUFFIXES or any(wanted <= c and len(c) > 1 for c in cells)


def filled(record: lmloom.Record, name: str) -> str:
    text = record.text(name)
    return text if text.strip() else record.fail(f'"{name}" is empty')
