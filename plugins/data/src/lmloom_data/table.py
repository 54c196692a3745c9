"""Texts or pairs of texts, each with a label."""

import collections
import itertools
import json
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence

import attrs

import lmloom
from lmloom_data.columns import Columns, filled

_NO_LABEL = {
    *("-", "--", "_", "?", "??", "???", "-1", "-100", "-999"),
    *("n/a", "#n/a", "na", "<na>", "nan", "null", "unlabeled", "unlabelled", "unsup"),
}


@attrs.frozen(kw_only=True)
class Table(Columns):
    """Labelled texts or pairs in CSV, TSV, JSON, Parquet or Arrow, whatever the file's name.

    Columns are found by name, in any letter case. Lines above the header are a title.
    """

    outputs = "labels"
    implies = {  # noqa: RUF012
        "model": {"tie": False, "bias": True},
        "objective": "classification",
        "task": "classification",
    }

    text: str | tuple[str, str] = lmloom.option("text", "Its column, or the two of a pair.")
    label: str = lmloom.option("label", "Its column.")
    rename: dict[str, str] = lmloom.option(lambda _: {}, 'New names of labels: { 0 = "bad" }.')
    skip_labels: tuple[str | int, ...] | None = lmloom.option(
        None, 'Rows with these labels are left out: ["-"]. [] says that every label is a class.'
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if len({name.casefold() for name in (*self.given, self.label)}) < 2 + self.paired:
            raise ValueError("each text and the label need a column of their own")

    @property
    def paired(self) -> bool:
        return not isinstance(self.text, str)

    @property
    def given(self) -> Mapping[str, str]:
        return dict.fromkeys([self.text] if isinstance(self.text, str) else self.text, "data.text")

    @property
    def columns(self) -> Mapping[str, str]:
        return {**self.given, self.label: "data.label"}

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        skipped = {_plain(label) for label in self.skip_labels or ()}
        for source in sources:
            for record in self.records(source, self.columns):
                if skipped and _plain(record.get(self.label)) in skipped:
                    continue
                texts = tuple(filled(record, name).strip() for name in self.given)
                written = self._label(record)
                label = self.rename.get(written, written)
                yield lmloom.Example(texts, label, file=source.name, lines=(record.line,))

    def labels(self, found: Sequence[str]) -> Sequence[str]:
        """They are taken as they are, with a warning if they do not look like classes."""
        if doubt := self._wrong_column(found) or self._no_label(found):
            warnings.warn(doubt, stacklevel=1)
        return found

    def _wrong_column(self, found: Sequence[str]) -> str | None:
        """Nearly every row has a label of its own, or the texts repeat more than the labels."""
        if len(found) < 5:
            return None
        rows = list(itertools.islice(self.examples(self.train.sources()), 2 * len(found) + 100))
        texts, labels = len({row.texts for row in rows}), len({row.targets for row in rows})
        if len(found) < 0.8 * len(rows) and labels < 2 * texts:
            return None
        by_place = not self.header and not self.label.isdecimal()
        column = len(self.columns) if by_place else self.label
        return (
            f'{rows[0].file}: column "{column}" is read as the label, and has {len(found):,} '
            f'different values, such as "{rows[0].targets[0][:30]}". If it is the wrong one, set '
            "data.text and data.label, by number if there is no header. If not, list head.labels."
        )

    def _no_label(self, found: Sequence[str]) -> str | None:
        """Beside "+" or -2, "-" and -1 are on a scale. So is a common -1 beside 0 and 1."""
        plain = set(map(_plain, found))
        marks = plain & (_NO_LABEL - {"-", "--", "-1"} if plain & {"+", "+1", "-2"} else _NO_LABEL)
        if self.skip_labels is not None or len(found) < 3 or not marks:
            return None
        counts: collections.Counter[str] = collections.Counter()
        first = None
        for row in self.examples(self.train.sources()):
            counts[row.targets[0]] += 1
            first = first or (row if _plain(row.targets[0]) in marks else None)
        labels = sorted(label for label in counts if _plain(label) in marks)
        marked, rows = sum(counts[label] for label in labels), counts.total()
        if not first or (plain == {"-1", "0", "1"} and marked > rows / 10):
            return None
        return (
            f'{first.place()}: "{first.targets[0]}" often means that a row has no label, '
            f"and is read as a class. To leave out {marked:,} of {rows:,} rows, set "
            f"data.skip_labels = {json.dumps(labels)}. To keep them, set it to []."
        )

    def _label(self, record: lmloom.Record) -> str:
        """JSON may have true, false or a number, which pandas may have turned from 1 to 1.0."""
        if isinstance(value := record.get(self.label), int):
            return json.dumps(value)
        if isinstance(value, float):
            return str(record.number(self.label)).removesuffix(".0")
        return unicodedata.normalize("NFC", filled(record, self.label).strip())


def _plain(label: object) -> str:
    """One spelling for "N/A" and "n/a", for -1 and "-1.0", and for an empty cell and null."""
    text = "" if label is None else unicodedata.normalize("NFC", str(label))
    return text.strip().casefold().removesuffix(".0")
