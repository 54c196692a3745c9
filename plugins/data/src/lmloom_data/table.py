"""Texts or pairs of texts, each with a label."""

import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

import attrs

import lmloom
from lmloom_data.columns import Columns, filled


@attrs.frozen(kw_only=True)
class Table(Columns):
    """Labelled texts or pairs in CSV, TSV or JSON Lines, whatever the file's name.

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
        for source in sources:
            for record in self.records(source, self.columns):
                texts = tuple(filled(record, name).strip() for name in self.given)
                written = self._label(record)
                label = self.rename.get(written, written)
                yield lmloom.Example(texts, label, file=source.name, lines=(record.line,))

    def _label(self, record: lmloom.Record) -> str:
        """JSON may have true, false or a number, which pandas may have turned from 1 to 1.0."""
        if isinstance(value := record.get(self.label), int):
            return json.dumps(value)
        if isinstance(value, float):
            return str(record.number(self.label)).removesuffix(".0")
        return unicodedata.normalize("NFC", filled(record, self.label).strip())
