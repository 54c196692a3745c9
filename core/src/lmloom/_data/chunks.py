"""Documents in chunks of bounded length, cut where a tokenizer would cut them anyway."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lmloom._interfaces.data import Document

CHUNK = 16_384  # characters

# Up to the last space that follows a word, or failing that, to the last that follows anything.
_CUTS = re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL)


class Chunk(NamedTuple):
    text: str
    last: bool


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def chunks(documents: Iterable[Document]) -> Iterator[Chunk]:
    """The cuts depend on a document's text alone, not on its blocks. Empty documents vanish."""
    for document in documents:
        rest = ""
        for block in [document] if isinstance(document, str) else document:
            text, start = rest + block, 0
            while len(text) - start > CHUNK:
                stop = _cut(text, start)
                yield Chunk(text[start:stop], last=False)
                start = stop
            rest = text[start:]
        if rest:
            yield Chunk(rest, last=True)


def _cut(text: str, start: int) -> int:
    for pattern in _CUTS:
        if match := pattern.match(text, start, start + CHUNK):
            return match.end()
    return start + CHUNK
