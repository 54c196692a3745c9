"""Tells the fields that describe a record from those that could be learned from."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_ORIGINS = {"source", "src", "language", "lang", "meta", "metadata", "domain", "dump", "crawl"}
_ADDRESSES = {"url", "uri", "link"}
_METADATA = {
    *(*_ORIGINS, *_ADDRESSES, "id", "idx", "index", "uuid", "hash", "file", "filename", "path"),
    *("date", "time", "timestamp", "year", "created", "added", "updated", "published", "version"),
    *("title", "author", "name", "license", "licence", "split", "subset", "dataset", "unnamed"),
    *("quality", "perplexity", "count", "length", "size", "tokens", "words", "page", "chapter"),
}
_MOST_CLASSES = 100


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
    names = [name for name in rows[0] if name.strip().casefold() != text] if rows else []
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
