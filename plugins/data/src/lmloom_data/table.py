"""Texts or pairs of texts, each with a label."""

import collections
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

import lmloom
from lmloom_data import headers
from lmloom_data.columns import Columns
from lmloom_data.options import without_readmes

_NO_LABEL = {
    *("-", "--", "_", "?", "??", "???", "-1", "-100", "-999"),
    *("n/a", "#n/a", "na", "<na>", "nan", "null", "unlabeled", "unlabelled", "unsup"),
}
_NUMBER = re.compile(r"[-+]?(\d+|\d*[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_AS_CLASSES = "If every label is a class, set data.skip_labels = []."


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

    @classmethod
    def detect(cls, source: lmloom.Source, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """A column with a usual name, such as "review" or "sentiment", if it has no rival."""
        data = given["data"]
        if data.get("header") is False:
            return {}
        names = headers.names_in(source, data.get("encoding", "utf-8"))
        named = (data.get("text"), data.get("label"))
        names = [name for name in names if name not in named]
        texts = headers.text_columns([*names, "label"])
        pair = headers.pair_columns(names)
        found: dict[str, Any] = {}
        if {"text", "text_pair"} <= {*names} - {*data.get("ignore", ())}:
            found["text"] = ["text", "text_pair"]
        elif len(texts) == 1 and (texts == ["text"] or not pair):
            found["text"] = texts[0]
        elif len(pair) == 2 and not texts:
            found["text"] = pair
        if len(labels := headers.label_columns(names)) == 1:
            found["label"] = labels[0]
        return found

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
        for source in without_readmes(sources, strict=self.strict):
            for record in self.with_texts(source, self.given):
                if skipped and _plain(record.get(self.label)) in skipped:
                    continue
                texts = tuple(record.text(name).strip() for name in self.given)
                written = self._label(record)
                label = self.rename.get(written, written)
                yield lmloom.Example(texts, label, file=source.name, lines=(record.line,))

    def labels(self, found: Sequence[str]) -> Sequence[str]:
        """They are refused if they do not look like classes."""
        if not self.strict or self.skip_labels == ():
            return found
        if doubt := self._wrong_column(found) or self._not_classes(found) or self._no_label(found):
            raise lmloom.LmloomError(doubt)
        return found

    def _training_rows(self) -> Iterator[lmloom.Example]:
        return self.examples(self.train.sources())

    def _wrong_column(self, found: Sequence[str]) -> str | None:
        """Nearly every row has a label of its own, or the texts look more like labels."""
        by_place = not self.header and not self.label.isdecimal()
        if len(found) < 5 and not by_place:
            return None
        rows = list(itertools.islice(self._training_rows(), 2 * len(found) + 100))
        texts, labels = len({row.texts for row in rows}), len({row.targets for row in rows})
        varied = len(found) >= 5 and (len(found) >= 0.8 * len(rows) or labels >= 2 * texts)
        wordier = sum(row.targets[0].count(" ") - row.texts[0].count(" ") for row in rows) > 0
        if not (varied or (by_place and wordier and labels >= texts)) or _are_scores(found):
            return None
        column = len(self.columns) if by_place else self.label
        return (
            f'{rows[0].file}: column "{column}" is read as the label, and has {len(found):,} '
            f'different values, such as "{rows[0].targets[0][:30]}". If it is the wrong one, set '
            f"data.text and data.label{'' if self.header else ' by number'}. {_AS_CLASSES}"
        )

    def _not_classes(self, found: Sequence[str]) -> str | None:
        """Scores have an order, and a list has several labels. A class has neither."""
        if _are_scores(found):
            odd = {label for label in found if _is_fraction(label)}
            problem = "is a score, and a classifier knows no order. Group scores with data.rename"
        else:
            known = set(map(_plain, found))
            odd = {label for label in found if _is_list(label, known)}
            problem = "looks like several labels, and a row can have only one. See data.rename"
        if not odd:
            return None
        first = next(row for row in self._training_rows() if row.targets[0] in odd)
        return f'{first.place()}: "{first.targets[0][:60]}" {problem}. {_AS_CLASSES}'

    def _no_label(self, found: Sequence[str]) -> str | None:
        """Beside "+" or -2, "-" and -1 are on a scale. So is a common -1 beside 0 and 1."""
        plain = set(map(_plain, found))
        marks = plain & (_NO_LABEL - {"-", "--", "-1"} if plain & {"+", "+1", "-2"} else _NO_LABEL)
        if len(found) < 3 or not marks:
            return None
        counts: collections.Counter[str] = collections.Counter()
        first = None
        for row in self._training_rows():
            counts[row.targets[0]] += 1
            first = first or (row if _plain(row.targets[0]) in marks else None)
        labels = sorted(label for label in counts if _plain(label) in marks)
        marked, rows = sum(counts[label] for label in labels), counts.total()
        if not first or (plain == {"-1", "0", "1"} and marked > rows / 10):
            return None
        return (
            f'{first.place()}: "{first.targets[0]}" often means that a row has no label. '
            f"To leave out {marked:,} of {rows:,} rows, set data.skip_labels = "
            f"{json.dumps([*(self.skip_labels or ()), *labels])}. {_AS_CLASSES}"
        )

    def _label(self, record: lmloom.Record) -> str:
        """JSON may have true, false or a number, which pandas may have turned from 1 to 1.0."""
        if isinstance(value := record.get(self.label), int):
            return json.dumps(value)
        if isinstance(value, float):
            return str(record.number(self.label)).removesuffix(".0")
        if not _plain(value):
            record.fail(f'"{self.label}" is empty. data.skip_labels = [""] leaves out such rows.')
        return unicodedata.normalize("NFC", record.text(self.label).strip())


def _is_fraction(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label)) and not float(label.replace(",", ".")).is_integer()


def _are_scores(labels: Sequence[str]) -> bool:
    numbers = all(_NUMBER.fullmatch(label) or _plain(label) in _NO_LABEL for label in labels)
    return numbers and any(map(_is_fraction, labels))


def _is_list(label: str, known: set[str]) -> bool:
    """A comma or a slash may be part of a name, as in "Sci/Tech", so the other labels decide."""
    if re.search(r"[^|;][|;]+[^|;]|^\[.*,.*\]$", label):
        return True
    for marks, enough in ((",", any), (r"[/+&\s]+", all)):
        parts = [*map(_plain, re.split(marks, label))]
        if len(parts) > 1 and enough(part in known for part in parts):
            return True
    return False


def _plain(label: object) -> str:
    """One spelling for "N/A" and "n/a", for -1 and "-1.0", and for an empty cell and null."""
    text = "" if label is None else unicodedata.normalize("NFC", str(label))
    return text.strip().casefold().removesuffix(".0")
