"""Running text, from plain files or from one field of some records."""

import fnmatch
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import attrs

import lmloom
from lmloom_data import headers
from lmloom_data.options import encoding_option
from lmloom_data.records import column_names, records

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
            return _at_usual_separators(documents, source.name, records=bool(field))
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
    classes, texts = headers.possible_targets(rows, text, whole=len(rows) < _SAMPLE)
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


# Text that stands between the documents of a corpus, such as "<|endoftext|>"

# One that is quoted is being talked about, and <s> within a sentence is HTML's strikethrough.
_USUAL = re.compile(
    r"""<s> [^\s<] [^<\n]{,80} </s> (?= [ ,.]+ \w )
      | (?P<usual> < (?: [|｜]? (?: end[_▁]?of[_▁]?(?:text|doc|document|sentence) | eo[sdt] ) [|｜]?
                       | /s | /doc ) >
                 | \[ (?<! [\w\])] \[ ) (?-i: EOS ) \] )
        (?! [`"'] (?: [\s,.:;)\]}] | $ ) )""",
    re.VERBOSE | re.IGNORECASE,
)
_OVERLAP = 128  # characters; more than any match
_SHORT = 4  # blocks


def _at_usual_separators(
    documents: Iterable[lmloom.Document], name: str, *, records: bool
) -> Iterator[lmloom.Document]:
    """Divide each document at the separator that its start shows, and refuse a doubtful one.

    `records` are documents already, so a doubtful one in the middle of a record is text.
    """
    for document in documents:
        if isinstance(document, str):
            start = document
        else:
            blocks = iter(document)
            first = list(itertools.islice(blocks, _SHORT))
            start, document = "".join(first), itertools.chain(first, blocks)
        found = _usual_in(start)
        if separator := next((match[0] for match in found if _is_certain(match)), None):
            yield from separated([document], separator)
        elif found and not (records and start[found[-1].end() :].strip()):
            _refuse(name, found[0][0])
        else:
            yield document if isinstance(document, str) else _watched(document, name)


def _usual_in(text: str) -> list[re.Match[str]]:
    if "<" not in text and "[EOS]" not in text:
        return []
    return [match for match in _USUAL.finditer(text) if match["usual"]]


def _is_certain(match: re.Match[str]) -> bool:
    """It ends a line and closes no tag, or it is a special token and no word of a sentence."""
    text, found = match.string, match[0]
    before = text[max(match.start() - 2, 0) : match.start()]
    after = text[match.end() : match.end() + _OVERLAP]
    if found[1] in "|｜":
        return not (re.fullmatch(r"\w ", before) and re.match(r" [a-z]|[,.]", after))
    closes_a_tag = found[1] == "/" and re.search(f"<{found[2:-1]}[ >]", text)
    return not closes_a_tag and not after.partition("\n")[0].strip()


def _watched(blocks: Iterable[str], name: str) -> Iterator[str]:
    """A match near an edge is judged with the next block, which may have its closing quote."""
    text, judged = "", 0
    for block in itertools.chain(blocks, [""]):
        text += block
        until = len(text) - _OVERLAP if block else len(text)
        for match in _usual_in(text):
            if judged <= match.start() < until:
                _refuse(name, match[0])
        text = text[-2 * _OVERLAP :]
        judged = len(text) - _OVERLAP
        if block:
            yield block


def _refuse(name: str, found: str) -> NoReturn:
    raise lmloom.LmloomError(
        f'{name} has "{found}", which may end a document or be text. If it ends one, set '
        f'data.document_separator = "{found}". If not, set that to "".'
    )


def separated(documents: Iterable[lmloom.Document], separator: str) -> Iterator[lmloom.Document]:
    """What lies between separators, without the white space at its ends.

    A short one comes as a string, so that it goes whole to one split. A long one stays in blocks.
    """
    for document in documents:
        parts = _numbered([document] if isinstance(document, str) else document, separator)
        for _, run in itertools.groupby(parts, key=lambda part: part[0]):
            blocks = itertools.dropwhile(lambda text: not text.strip(), (text for _, text in run))
            start = list(itertools.islice(blocks, _SHORT))
            if text := "".join(start).lstrip():
                yield text if len(start) < _SHORT else itertools.chain([text], blocks)


def _numbered(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """Parts of documents, each with its document's number. What may be an end is held back."""
    number, rest = 0, ""
    for block in blocks:
        *ended, rest = (rest + block).split(separator)
        for text in ended:
            yield number, text.rstrip()
            number += 1
        settled = rest[: -len(separator)].rstrip()
        yield number, settled
        rest = rest[len(settled) :]
    yield number, rest.rstrip()
