"""Text that stands between the documents of a corpus, such as "<|endoftext|>"."""

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator

import attrs

import lmloom

# One that is quoted is being talked about, and <s> within a sentence is HTML's strikethrough.
_USUAL = re.compile(
    r"""< (?: s> [^\s<] [^<\n]{,80} </s> (?= [ ,.]+ \w )
            | (?P<usual> [|｜]? (?: end[_▁]?of[_▁]?(?:text|doc|document|sentence) | eo[sdt] ) [|｜]?
                       | /s | /doc ) > (?! [`"'][\s,.)] ) )""",
    re.VERBOSE | re.IGNORECASE,
)
_OVERLAP = 128  # characters; more than any match


@attrs.define
class Watch:
    """Lets documents pass, and warns of the first usual separator in them."""

    warned: bool = False

    def over(self, documents: Iterable[lmloom.Document], name: str) -> Iterator[lmloom.Document]:
        for document in documents:
            if isinstance(document, str):
                self._search(document, name)
                yield document
            else:
                yield self._blocks(document, name)

    def _blocks(self, blocks: Iterable[str], name: str) -> Iterator[str]:
        tail = ""
        for block in blocks:
            self._search(tail + block, name)
            tail = block[-_OVERLAP:]
            yield block

    def _search(self, text: str, name: str) -> None:
        if self.warned or ("<" not in text and "[EOS]" not in text):
            return
        usual = (match[0] for match in _USUAL.finditer(text) if match["usual"])
        if found := next(usual, "[EOS]" if "[EOS]" in text else None):
            self.warned = True
            warnings.warn(
                f'{name} has "{found}", which is read as ordinary text. If it ends a document, set '
                f'data.document_separator = "{found}". If not, set that to "".',
                stacklevel=1,
            )


def separated(documents: Iterable[lmloom.Document], separator: str) -> Iterator[lmloom.Document]:
    """What lies between separators, without the white space at its ends.

    A short one comes as a string, so that it goes whole to one split. A long one stays in blocks.
    """
    for document in documents:
        parts = _numbered([document] if isinstance(document, str) else document, separator)
        for _, run in itertools.groupby(parts, key=lambda part: part[0]):
            blocks = itertools.dropwhile(lambda text: not text.strip(), (text for _, text in run))
            start = list(itertools.islice(blocks, 4))
            if text := "".join(start).lstrip():
                yield text if len(start) < 4 else itertools.chain([text], blocks)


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
