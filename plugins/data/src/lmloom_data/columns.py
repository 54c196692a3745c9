"""What the readers of CSV, TSV, JSON and Parquet share."""

import abc
import itertools
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs

import lmloom
from lmloom_data.delimited import folded
from lmloom_data.headers import SUFFIXES, TABLES
from lmloom_data.options import encoding_option, ignore_option, without_readmes
from lmloom_data.records import column_names, records
from lmloom_data.turns import Turns

_WORD = re.compile(r"\S+")
_SPACED = re.compile(r"[,;] ")
_ID = re.compile(r"(?i)(id|index|no\.?|#)?[,;]")
_SENTENCE = re.compile(r"[A-Z][a-z].*[,;] (I |[a-z])")


@attrs.frozen(kw_only=True)
class Columns(lmloom.ExampleData):
    header: bool = lmloom.option(True, 'Without one, columns go in order, or by "1", "2".')
    separator: str | None = lmloom.option(None, "Between cells; by default the header shows it.")
    quoted: bool | None = lmloom.option(
        None, "Whether quotes may wrap a cell; detected by default."
    )
    encoding: str = encoding_option()
    ignore: tuple[str, ...] = ignore_option()
    strict: bool = lmloom.option(True, "If false, doubtful columns and labels are not refused.")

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
        """The columns that a model reads, and those that it learns to predict."""
        return self.given

    def records(
        self, source: lmloom.Source, columns: Mapping[str, str], *, empty_rows: bool = False
    ) -> Iterator[lmloom.Record]:
        """With no header, a column that has no number takes its place among `columns`."""
        stored = {
            name: name if self.header or name.isdecimal() else str(number)
            for number, name in enumerate(columns, 1)
        }
        found = records(
            source,
            self.encoding,
            columns={stored[name]: option for name, option in columns.items()},
            separator=self.separator,
            header=self.header,
            quoted=self.quoted,
            empty_rows=empty_rows,
        )
        if self.strict and self.quoted is None and source.suffix in (*TABLES, ".txt"):
            found = map(_unless_it_swallows_rows, found)
        if self.header:
            yield from found
            return
        for index, record in enumerate(found):
            if index == 0 and self.strict and (doubt := self._doubt(record, columns, stored)):
                record.fail(doubt)
            yield attrs.evolve(record, fields={name: record.get(stored[name]) for name in stored})

    def _doubt(
        self, first: lmloom.Record, columns: Mapping[str, str], stored: Mapping[str, str]
    ) -> str:
        """What the first row of a file without a header says against the way that it is read."""
        cells = [folded(str(first.get(number))) for number in stored.values()]
        name, option = [*columns.items()][-1]
        names = {name.casefold(), option.removeprefix("data.")}
        if any(cell in names and not cell.isdecimal() for cell in cells):
            return "this looks like a header. Remove data.header = false."
        width = sum(bool(str(cell).strip()) for cell in first.fields.values())
        if width > len({*self.columns, *columns}) and stored.keys() != {*stored.values()}:
            options = " and ".join(dict.fromkeys(columns.values()))
            return f'it has {width} columns, and no header. Give {options} by number, such as "2".'
        return ""

    def with_texts(self, source: lmloom.Source, names: Collection[str]) -> Iterator[lmloom.Record]:
        """Yield the records that have a text under each of `names`.

        Another column that bears on what is learned, such as a context or a weight, is refused.
        """
        empty = []
        for record in self.records(source, self.columns):
            if problem := self._unused(source, record):
                record.fail(problem)
            if all(record.get(name) is not None and record.text(name).strip() for name in names):
                yield record
            else:
                empty.append(record.line)
        warn_of(source, empty, "a text is empty, so the row is left out")

    def _unused(self, source: lmloom.Source, record: lmloom.Record) -> str:
        """A lost context is refused at once. What matters only to scoring is returned."""
        if not (self.strict and (others := self._others(record))):
            return ""
        rest = lmloom.Record(record.place, {name: record.fields[name] for name in others})
        turns = Turns(source, rest, self.ignore, strict=True)
        turns.account([str(record.get(name)) for name in self.columns])
        return turns.problem

    def _others(self, record: lmloom.Record) -> list[str]:
        ours = {folded(name) for name in self.columns}
        return [name for name in record.fields if folded(name) not in {*ours, ""}]

    def ignored_fields(self, sources: Sequence[lmloom.Source]) -> Collection[str]:
        sources = without_readmes(sources, strict=self.strict)
        rows = (row for source in sources for row in self.records(source, self.columns))
        return dict.fromkeys(name.strip() for row in rows for name in self._others(row))

    def inputs(self, source: lmloom.Source) -> Iterator[tuple[str, ...]] | None:
        return self._inputs(source) if self.is_table(source) else None

    def _inputs(self, source: lmloom.Source) -> Iterator[tuple[str, ...]]:
        for record in self.records(source, self.given, empty_rows=True):
            self._unused(source, record)
            yield tuple(map(record.text, self.given))

    def is_table(self, source: lmloom.Source) -> bool:
        """By its name, or by its columns: all of ours, or the given ones in its first line."""
        names = column_names(source, self.encoding, having=self.columns)
        known = source.suffix in SUFFIXES or source.is_columnar
        if known or {name.casefold() for name in self.given} <= set(names):
            return True
        lines = itertools.islice(filter(str.strip, source.lines(self.encoding)), 2)
        return not names and self._is_header(source, *lines)

    def _is_header(self, source: lmloom.Source, first: str = "", second: str | None = None) -> bool:
        """It is no sentence, such as "Text, please", and the next line has its separator too."""
        if len(column_names(lmloom.Source(source.name, first), self.encoding, self.given)) < 2:
            return False
        if self.separator:
            return True
        if _SENTENCE.match(first) or not set("\t,;|") & set(first) & set(second or first):
            return False
        if _SPACED.search(first) and "\t" not in first and not _ID.match(first):
            raise lmloom.LmloomError(
                f'{source.name}: "{first[:40]}" could be a header or a text. If it is a header, '
                'set data.separator. For `predict` to read plain lines, set data.field = "".'
            )
        return True


def warn_of(source: lmloom.Source, lines: list[int], problem: str) -> None:
    if lines:
        more = f" and {len(lines) - 5:,} more" if lines[5:] else ""
        unit = "row" if source.is_columnar else "line"
        place = f"{unit}{'s' if lines[1:] else ''} {', '.join(map(str, lines[:5]))}{more}"
        warnings.warn(f"{source.name}, {place}: {problem}", stacklevel=1)


def _unless_it_swallows_rows(record: lmloom.Record) -> lmloom.Record:
    """Two stray quotes make one cell of the rows between them.

    Each of its lines then has a row's cells, and a single word wherever the row has one.
    """
    cells = [*map(str, record.fields.values())]
    if not any(cell.count("\n") > 1 for cell in cells):
        return record
    short = [index for index, cell in enumerate(cells) if _WORD.fullmatch(cell)]
    for separator in ",;" if short else "":
        rows = [line.split(separator) for line in separator.join(cells).split("\n")]
        if all(
            len(row) == len(cells) and all(_WORD.fullmatch(row[index]) for index in short)
            for row in rows
        ):
            record.fail(
                f"a quote here makes one cell of {len(rows):,} lines that look like rows. If "
                "quotes are text, set data.quoted = false. If it is one cell, set it to true."
            )
    return record
