"""Running text, from plain files or from one field of some records."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import attrs

import lmloom
from lmloom_data.encoding import encoding_option


@attrs.frozen(kw_only=True)
class Text(lmloom.Data):
    """Plain text, or one `field` of JSON Lines, CSV or TSV. A name that ends in ".gz" is unpacked.

    Blank lines separate paragraphs and are not documents. A document that is a line or a
    paragraph loses its last line end, for which its EOS stands.
    """

    documents: Literal["file", "line", "paragraph"] = lmloom.option(
        "file", 'What an EOS ends. With `field`, "file" means each record.'
    )
    field: str | None = lmloom.option(None, "The key or the column that holds the text.")
    encoding: str = encoding_option()
    binary: bool = lmloom.option(False, "Take the bytes as they are, line ends included.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.binary and (self.field or self.encoding != "utf-8-sig"):
            raise ValueError("binary data has neither an encoding nor a field")

    def read(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Document]:
        encoding = None if self.binary else self.encoding
        for source in sources:
            if self.field is not None:
                yield from self._records(source, self.field)
            elif source.suffix in (".jsonl", ".ndjson") and not self.binary:
                raise lmloom.LmloomError(
                    f"{source.name} is JSON Lines. Set data.field to the key that holds the text."
                )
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
