"""Text that stands between the documents of a corpus, such as "<|endoftext|>"."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NoReturn

import lmloom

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


def at_usual_separators(
    documents: Iterable[lmloom.Document], name: str, *, records: bool
) -> Iterator[lmloom.Document]:
    """Divides each document at the separator that its start shows, and refuses a doubtful one.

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
