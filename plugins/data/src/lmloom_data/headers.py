"""What the names of a file's columns say about it, where the spec leaves that open."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import lmloom
from lmloom_data.delimited import TITLE_LINES, folded
from lmloom_data.records import column_names

TABLES = (".csv", ".tsv")
SUFFIXES = (*TABLES, ".jsonl", ".ndjson", ".json")
TAGGED = (".conll", ".conllu", ".iob", ".iob2", ".bio")

WHOLE = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
ANSWERS = ("completion", "output", "response", "answer", "solution")

_TEXT = re.compile(
    r"(text|content|body|review|sentence|document|article|story|tweet|comment|message|utterance"
    r"|phrase|full(?=.?text))([ _.]?(text|body|content))?"
)
_PAIR = re.compile(r"premise|hypothesis|(sentence|text|question)[ _]?[12ab]")
_CLASSES = ("label", "labels", "gold_label", "class", "sentiment", "polarity", "intent")
_RATINGS = ("rating", "stars", "star_rating")
_MAYBE_CLASSES = ("category", "topic", "target", "score")  # A corpus has these as metadata.
_OTHERS = (*WHOLE, *QUESTIONS, "chosen", "source")

_ORIGINS = {"source", "src", "language", "lang", "meta", "metadata", "domain", "dump", "crawl"}
_ADDRESSES = {"url", "uri", "link"}
_METADATA = {
    *(*_ORIGINS, *_ADDRESSES, "id", "idx", "index", "uuid", "hash", "file", "filename", "path"),
    *("date", "time", "timestamp", "year", "created", "added", "updated", "published", "version"),
    *("title", "author", "name", "license", "licence", "split", "subset", "dataset", "unnamed"),
    *("quality", "perplexity", "count", "length", "size", "tokens", "words", "page", "chapter"),
}

_TAGGED_WORD = re.compile(r"(\S+[ \t]+){1,4}(O|[BIES]-\S+)\s*")

_MOST_CLASSES = 100
_LONGEST_NAME = 64  # characters


def names_in(source: lmloom.Source, encoding: str) -> list[str]:
    """The keys of a file's records, or its header if that has a usual name, in lower case.

    Under a name that does not say CSV, the header is the first line, and must not be prose.
    """
    if keys := column_names(source, encoding):
        return keys
    is_table = source.suffix in TABLES
    lines = [line.casefold() for line in first_lines(source, encoding)]
    if not is_table and _is_prose(*lines[:2]):
        return []
    widths = set()
    for line in lines[: TITLE_LINES if is_table else 1]:
        cells = [name for cell in re.split("[,\t;|]", line) if (name := cell.strip(' "'))]
        usual = [c for c in cells if c in _OTHERS or _TEXT.fullmatch(c) or _PAIR.fullmatch(c)]
        is_row = len(cells) > 1 and len(cells) in widths
        if usual and not is_row and max(map(len, cells)) <= _LONGEST_NAME:
            return column_names(source, encoding, having=usual)
        widths.add(len(cells))
    return []


def first_lines(source: lmloom.Source, encoding: str) -> list[str]:
    """Those that are not blank. The last may be cut short."""
    with source.open(encoding) as file:
        return [*filter(str.strip, file.read(2**14).split("\n"))]


def has_tagged_words(source: lmloom.Source, encoding: str) -> bool:
    """By its name, or as each line at its start ends in an entity tag."""
    if source.suffix in TAGGED:
        return True
    lines = [] if source.is_columnar else first_lines(source, encoding)[:-1]
    lines = [line for line in lines if not line.startswith("#")]
    return len(lines) > 4 and all(map(_TAGGED_WORD.fullmatch, lines))


def _is_prose(first: str = "", second: str = "") -> bool:
    """A header shares a separator with the next line, and has no space after it."""
    return not set("\t,;|") & set(first) & set(second) or bool(re.search("[,;] ", first))


def text_columns(names: Sequence[str]) -> list[str]:
    """Those that could hold the text. One that is called just that has no rival."""
    found = ["text"] if "text" in names else [name for name in names if _TEXT.fullmatch(name)]
    is_labelled = {*names} & {*_CLASSES} and not {*names} & {*ANSWERS}
    return found or [name for name in names if is_labelled and name in QUESTIONS]


def is_plainly_labelled(text: str, label: str) -> bool:
    """Whether a column with few values is a label by its name, or as it stands beside a review."""
    named = words_of(label) & {*_CLASSES, *_RATINGS, "target", "emotion"}
    return bool(named or re.match("review|tweet|comment", text))


def pair_columns(names: Sequence[str]) -> list[str]:
    return [name for name in names if _PAIR.fullmatch(name)]


def label_columns(names: Sequence[str]) -> list[str]:
    """Those that could hold the label, of the likeliest sort that there is."""
    sorts = (["label"], _CLASSES, _RATINGS, _MAYBE_CLASSES)
    return next(filter(None, ([name for name in names if name in sort] for sort in sorts)), [])


def reader_for(names: Sequence[str]) -> str | None:
    """The `data.type` of records with these names, unless they are running text or unknown."""
    found = set(names)
    if {"chosen", "rejected"} <= found:
        return "preferences"
    if is_message(found) or found & {*WHOLE} or (found & {*QUESTIONS} and found & {*ANSWERS}):
        return "chat"
    if found & {*_CLASSES, *_RATINGS} and (text_columns(names) or pair_columns(names)):
        return "table"
    return "pairs" if {"source", "target"} <= found and "text" not in found else None


def is_message(names: Collection[str]) -> bool:
    """Whether a record with these fields is one message, and no conversation."""
    found = {"role", "content"} <= {*names} or {"from", "value"} <= {*names}
    return found and not {*names} & {*WHOLE, *QUESTIONS}


def words_of(name: str) -> set[str]:
    """Both "review_id" and "ReviewId" have "review" and "id"."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def is_metadata(name: str) -> bool:
    return not name.strip() or bool(words_of(name) & _METADATA)


def is_text(value: object, words: int = 2) -> bool:
    return isinstance(value, str) and len(value.split()) >= words and any(map(str.isalpha, value))


def possible_targets(
    rows: Sequence[Mapping[str, Any]], text: str, *, whole: bool
) -> tuple[list[str], list[str]]:
    """The columns beside `text` that have few values, and those that have other texts.

    Unless `rows` are the `whole` file, one value counts as few, as it may be sorted by its label.
    A page from the web has none, and a text that says where it is from may be scored and sorted.
    """
    names = [name for name in rows[0] if folded(name) != text] if rows else []
    words = {word for name in names for word in words_of(name)}
    sorting = {"score", "category", "topic", "type"} if words & _ORIGINS else set()
    classes, texts = [], []
    for name in () if words & _ADDRESSES else names:
        if is_metadata(name) or words_of(name) & sorting:
            continue
        values = [row[name] for row in rows if row.get(name) not in (None, "")]
        distinct = len({*map(str, values)})
        if distinct <= min(len(values) / 2, _MOST_CLASSES):
            if distinct > whole and all(map(_could_be_a_class, values)):
                classes.append(name.strip())
        elif sum(map(is_text, values)) > len(rows) / 2:
            texts.append(name.strip())
    return classes, texts


def _could_be_a_class(value: object) -> bool:
    is_fraction = re.fullmatch(r"-?\d*\.\d*[1-9]\d*", str(value))
    return isinstance(value, str | int | float) and not is_fraction
