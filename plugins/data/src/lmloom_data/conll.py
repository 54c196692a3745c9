"""Tagged words, one to a line."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import attrs

import lmloom
from lmloom_data.encoding import encoding_option

_ENTITY_TAG = re.compile(r"[BIESLU]-.+|O", re.IGNORECASE)
_CONLLU = 10  # columns


class Line(NamedTuple):
    number: int
    cells: list[str]


@attrs.frozen(kw_only=True)
class CoNLL(lmloom.ExampleData):
    """CoNLL columns or CoNLL-U: a word and its tag on each line, and a blank line after a sentence.

    Entity tags in IOB1, IOB2, BIOES or BILOU all become IOB2. Comments, -DOCSTART- lines, and
    CoNLL-U's ranges and empty nodes are no words.
    """

    outputs = "tags"
    implies = {"model": {"tie": False, "bias": True}, "objective": "tagging", "task": "tagging"}  # noqa: RUF012

    word: int | None = lmloom.option(None, "Its column: the first, or CoNLL-U's FORM.", at_least=1)
    tag: int | None = lmloom.option(None, "Its column: the last, or CoNLL-U's UPOS.", at_least=1)
    scheme: Literal["auto", "plain"] = lmloom.option("auto", "Plain takes B-X for a tag as any.")
    encoding: str = encoding_option()

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for source in sources:
            examples = list(self._sentences(source))
            tags = {tag for example in examples for tag in example.targets}
            entities = self.scheme == "auto" and any(
                t[:2].upper() in ("B-", "I-", "S-", "U-") for t in tags
            )
            yield from map(_in_iob2, examples) if entities else examples

    def labels(self, found: Sequence[str]) -> Sequence[str]:
        """Any type of entity may begin and go on, whether or not it did in training."""
        if self.scheme == "plain" or not all(map(_ENTITY_TAG.fullmatch, found)):
            return found
        types = {tag[2:].casefold(): tag[2:] for tag in found if tag != "O"}
        return ["O", *(f"{start}-{types[key]}" for key in sorted(types) for start in "BI")]

    def _sentences(self, source: lmloom.Source) -> Iterator[lmloom.Example]:
        first: Line | None = None
        for blank, run in itertools.groupby(self._lines(source), key=lambda line: not line.cells):
            if blank:
                continue
            lines = list(run)
            first = first or lines[0]
            universal = len(first.cells) == _CONLLU and first.cells[0][0].isdecimal()
            word, tag = (
                self.word or 1 + universal,
                self.tag or (4 if universal else len(first.cells)),
            )
            for number, cells in lines:
                if problem := _flaw(cells, first, word, tag):
                    raise lmloom.LmloomError(f"{source.name}, line {number}: {problem}")
            if lines := [line for line in lines if not universal or line.cells[0].isdecimal()]:
                texts, tags = (tuple(line.cells[n - 1] for line in lines) for n in (word, tag))
                numbers = tuple(line.number for line in lines)
                yield lmloom.Example(texts, tags, file=source.name, lines=numbers)

    def _lines(self, source: lmloom.Source) -> Iterator[Line]:
        """Where tabs separate the columns, a word may hold a space."""
        starting, width = True, 0
        with source.open(self.encoding) as file:
            for number, text in enumerate(file, 1):
                text = text.strip(" \t\n")
                cells = (
                    re.split(" *\t[ \t]*" if "\t" in text else " +", text) if text.strip() else []
                )
                # "# O" may be a word and its tag, but "# text = A" cannot.
                like_a_word = "\t" in text or (len(cells) == (width or 2) and "=" not in text)
                if text.startswith("#") and starting and not (like_a_word and width < _CONLLU):
                    continue
                cells = [] if text.upper().startswith("-DOCSTART-") else cells
                starting, width = not cells, width or len(cells)
                yield Line(number, cells)


def _flaw(cells: list[str], first: Line, word: int, tag: int) -> str | None:
    if len(cells) != len(first.cells):
        return (
            f"it has {len(cells)} columns, and line {first.number} has {len(first.cells)}. "
            'A title or a comment needs a "#" before it.'
        )
    if word == tag or max(word, tag) > len(cells):
        return (
            f"expected a word in column {word} and its tag in column {tag + (word == tag)}, "
            "between tabs or spaces. See data.word and data.tag."
        )
    return None


def _in_iob2(example: lmloom.Example) -> lmloom.Example:
    """An entity begins where it says so, or where there is none of its type to go on with."""
    tags, inside = [], None
    for index, tag in enumerate(example.targets):
        if not _ENTITY_TAG.fullmatch(tag):
            raise lmloom.LmloomError(
                f'{example.place(index)}: "{tag}" is no entity tag like the others, such as B-PER '
                'or O. For other tags, set data.scheme = "plain".'
            )
        start, kind = tag[0].upper(), tag[2:]
        goes_on = start in "IEL" and kind.casefold() == inside
        tags.append("O" if start == "O" else f"{'I' if goes_on else 'B'}-{kind}")
        inside = kind.casefold() if start in "BI" else None
    return attrs.evolve(example, targets=tuple(tags))
