"""Running text, from plain files or from one field of some records."""

import fnmatch
import io
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs

import lmloom
from lmloom_data import headers
from lmloom_data.metadata import possible_targets
from lmloom_data.options import encoding_option
from lmloom_data.records import column_names, records
from lmloom_data.separators import at_usual_separators, separated

_OF_RUNNING_TEXT = {"documents", "document_separator", "field", "binary", "stream"}
_SAMPLE = 500  # records


@attrs.frozen(kw_only=True)
class Text(lmloom.Data):
    """Plain text, or one `field` of JSON, CSV, TSV, Parquet or Arrow. It may be compressed.

    Records need no `field` if one has a usual name, such as `text` or `review`.
    Blank lines separate paragraphs and are not documents. A document that is a line or a
    paragraph loses its last line end, for which its EOS stands.
    """

    independent_files = True

    documents: Literal["file", "line", "paragraph"] = lmloom.option(
        "file", 'What an EOS ends. With `field`, "file" means each record.'
    )
    document_separator: str | None = lmloom.option(
        None, 'Text that ends a document too; by default "<|endoftext|>" or the like. "" is none.'
    )
    field: str | None = lmloom.option(
        None, 'The key or column of the text; by default a usual one. "" reads records as text.'
    )
    encoding: str = encoding_option()
    binary: bool = lmloom.option(False, "Take the bytes as they are, line ends included.")
    strict: bool = lmloom.option(True, "If false, a separator or a CSV may be learned as prose.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.binary and (self.field or self.encoding != "utf-8-sig"):
            raise ValueError("binary data has neither an encoding nor a field")

    @classmethod
    def detect(cls, source: lmloom.Source, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Examples go to their own reader, unless the spec asks for running text."""
        data = given["data"]
        if data.keys() & {"type", *_OF_RUNNING_TEXT} or given.get("preset") == "masked":
            return {}
        encoding = data.get("encoding", "utf-8")
        names = headers.names_in(source, encoding)
        reader = headers.reader_for(names)
        if not reader and headers.has_tagged_words(source, encoding):
            reader = "conll"
        if reader != "conll" and "label" in data:
            reader = "table"
        if not reader and "header" in data:
            reader = "pairs" if data.keys() & {"source", "target"} else "table"
        if reader:
            return {"type": reader}
        texts = headers.text_columns(names)
        is_open = len(texts) == 1 and data.get("strict", True)
        return _by_values(source, encoding, texts[0]) if is_open else {}

    def ignored_fields(self, sources: Sequence[lmloom.Source]) -> Collection[str]:
        """Those of each file's first record, as a corpus is too large to read for this."""
        return dict.fromkeys(
            name
            for source in sources
            if (field := self._field_of(source))
            for name in column_names(source, self.encoding, having=[field])
            if name not in ("", field.casefold())
        )

    def read(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Document]:
        for source in sources:
            yield from self.read_file(source)

    def read_file(self, source: lmloom.Source) -> Iterator[lmloom.Document]:
        """Yield the documents of one file."""
        field = self._field_of(source)
        if field and self.strict and source.is_readme:
            return iter(())
        documents = self._documents(source, field)
        if self.document_separator is None and self.strict and not self.binary:
            return at_usual_separators(documents, source.name, records=bool(field))
        separator = self.document_separator
        return separated(documents, separator) if separator else documents

    def inputs(self, source: lmloom.Source) -> Iterator[tuple[str, ...]] | None:
        if not (field := self._field_of(source)):
            return None
        rows = records(source, self.encoding, columns={field: "data.field"}, empty_rows=True)
        return ((row.text(field),) for row in rows)

    def _field_of(self, source: lmloom.Source) -> str | None:
        """The column that has the text, if the file has records."""
        if self.field is not None or self.binary or (not self.strict and self._is_own(source)):
            return self.field
        names = headers.names_in(source, self.encoding)
        if not (names or source.is_columnar or source.suffix in headers.SUFFIXES):
            return None
        if not (names or source.is_columnar or headers.first_lines(source, self.encoding)):
            return None
        if source.suffix in (".jsonl", ".ndjson"):
            next(records(source, self.encoding), None)  # A broken line is named.
        reader, columns = headers.reader_for(names), headers.text_columns(names)
        if columns == ["text"] or (len(columns) == 1 and reader in (None, "table")):
            return columns[0]
        listed = f" ({', '.join(names[:10])})" if names else ""
        problem = (
            f"{source.name} holds records{listed}. Set data.field to the name of the text's column"
        )
        if reader := reader or ("table" if headers.pair_columns(names) else None):
            problem += f', or data.type = "{reader}" to read them as examples'
        if not source.is_columnar:
            problem += '. To take the file as it is, set data.field = ""'
        raise lmloom.LmloomError(f"{problem}.")

    def _is_own(self, source: lmloom.Source) -> bool:
        """Whether it is in one of the splits, and not just given to `eval`."""
        splits = (self.train, self.validation, self.test)
        patterns = [pattern for files in splits for pattern in getattr(files, "patterns", ())]
        path = Path(source.name).resolve()
        return source.text is not None or any(
            path.is_relative_to(pattern.resolve())
            or fnmatch.fnmatch(source.name, str(pattern).replace("**/", ""))
            for pattern in patterns
        )

    def _documents(self, source: lmloom.Source, field: str | None) -> Iterator[lmloom.Document]:
        encoding = None if self.binary else self.encoding
        if field:
            yield from self._records(source, field)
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
        for record in records(source, self.encoding, columns={field: "data.field"}):
            text = record.text(field)
            yield from [text] if self.documents == "file" else self._divide(io.StringIO(text, None))


def _by_values(source: lmloom.Source, encoding: str, text: str) -> Mapping[str, Any]:
    """Records are running text only if nothing beside their `text` could be meant to be learned."""
    sample = itertools.islice(records(source, encoding, {text: "data.field"}), _SAMPLE)
    rows = [record.fields for record in sample]
    classes, texts = possible_targets(rows, text, whole=len(rows) < _SAMPLE)
    if len(classes) == 1 and headers.is_plainly_labelled(text, classes[0]):
        return {"type": "table", "label": classes[0]}
    if classes:
        name, kind = classes[0], "has few values"
        settings = f'data.type = "table" and data.label = "{name}"'
    elif texts:
        name, kind = texts[0], "is another text"
        settings = f'data.type = "pairs", data.source = "{text}" and data.target = "{name}"'
    else:
        return {"type": "text"}
    problem = (
        f'beside "{text}" there is "{name}", which {kind}. To predict it, set {settings}. '
        f'For a language model of "{text}" alone, set data.type = "text".'
    )
    raise lmloom.SpecError(source.name, [problem])
