"""Running text, from plain files or from one field of some records."""

import io
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import attrs

import lmloom
from lmloom_data.encoding import encoding_option
from lmloom_data.separators import Watch, separated

_AS_IT_IS = 'To take the file as it is, set data.field = "".'


@attrs.frozen(kw_only=True)
class Text(lmloom.Data):
    """Plain text, or one `field` of JSON, CSV, TSV, Parquet or Arrow. It may be compressed.

    Blank lines separate paragraphs and are not documents. A document that is a line or a
    paragraph loses its last line end, for which its EOS stands.
    """

    documents: Literal["file", "line", "paragraph"] = lmloom.option(
        "file", 'What an EOS ends. With `field`, "file" means each record.'
    )
    document_separator: str | None = lmloom.option(
        None, 'Text that ends a document too, such as "<|endoftext|>"; "" says there is none.'
    )
    field: str | None = lmloom.option(
        None, 'The key or the column that holds the text; "" takes records for plain text.'
    )
    encoding: str = encoding_option()
    binary: bool = lmloom.option(False, "Take the bytes as they are, line ends included.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.binary and (self.field or self.encoding != "utf-8-sig"):
            raise ValueError("binary data has neither an encoding nor a field")

    def read(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Document]:
        if self.field is None and not self.binary:
            self._object_to_records(sources)
        watch = Watch()
        for source in sources:
            documents = self.read_file(source)
            watched = self.document_separator is None and not self.binary
            yield from watch.over(documents, source.name) if watched else documents

    def read_file(self, source: lmloom.Source) -> Iterator[lmloom.Document]:
        documents, separator = self._documents(source), self.document_separator
        return separated(documents, separator) if separator else documents

    def _object_to_records(self, sources: Sequence[lmloom.Source]) -> None:
        """JSON among other files, or under another name, may be meant as text, so it only warns."""
        advice = f"Set data.field to the key or the column that holds the text. {_AS_IT_IS}"
        for source in sources:
            if source.is_columnar:
                listed = ", ".join(lmloom.column_names(source)[:10])
                raise lmloom.LmloomError(
                    f"{source.name} has columns ({listed}). Set data.field to that of the text."
                )
            if source.suffix in (".jsonl", ".ndjson"):
                raise lmloom.LmloomError(f"{source.name} is JSON Lines. {advice}")
        for source in sources:
            keys = lmloom.column_names(source, self.encoding)
            if keys and all(each.suffix == ".json" for each in sources):
                listed = ", ".join(keys[:10])
                raise lmloom.LmloomError(f"{source.name} holds JSON records ({listed}). {advice}")
            if keys or source.suffix in (".csv", ".tsv", ".json"):
                message = f"{source.name} seems to hold records, and is read as prose. {advice}"
                warnings.warn(message, stacklevel=1)
                return

    def _documents(self, source: lmloom.Source) -> Iterator[lmloom.Document]:
        encoding = None if self.binary else self.encoding
        if self.field:
            yield from self._records(source, self.field)
        elif self.documents == "file":
            yield source.blocks(encoding)
        else:
            with source.open(encoding) as lines:
                yield from self._divide(lines)

    def _divide(self, lines: Iterable[str]) -> Iterator[str]:
        gather = iter if self.documents == "line" else lambda run: ["".join(run)]
        for blank, run in itertools.groupby(lines, key=str.isspace):
            if not blank:
                yield from (document.removesuffix("\n") for document in gather(run))

    def _records(self, source: lmloom.Source, field: str) -> Iterator[str]:
        for record in lmloom.records(source, self.encoding, columns={field: "data.field"}):
            text = record.text(field)
            yield from [text] if self.documents == "file" else self._divide(io.StringIO(text, None))
