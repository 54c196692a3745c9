"""Tagged words, one to a line."""

import collections
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import attrs

import lmloom
from lmloom_data.encoding import encoding_option

_ENTITY_TAG = re.compile(r"[BIESLU]-.+|O", re.IGNORECASE)
_ANY_SCHEME = re.compile(r"[BIMESLUW]-.+|O", re.IGNORECASE)
_CHUNK_TAG = re.compile(r"[BIES]-([NVP]P|ADJP|ADVP|SBAR|PRT|CONJP|INTJ|LST|UCP|[NVP]C)|O")
_BEFORE_A_BLANK = re.compile(r"(\d+[ \t])?[ \t]")
_HEADER = re.compile(
    r"((?:id|sent\w*(?: #)?)\t)?(words?|tokens?|form|text)\t(.*[\t ])?(tags?|labels?|ner|u?pos)",
    re.IGNORECASE,
)
_BREAK = re.compile(r"\s*(-DOCSTART-|$)", re.IGNORECASE)
_CONLLU = 10  # columns


class Line(NamedTuple):
    number: int
    cells: list[str]


@attrs.frozen(kw_only=True)
class CoNLL(lmloom.ExampleData):
    """CoNLL columns or CoNLL-U: a word and its tag on each line, and a blank line after a sentence.

    Entity tags in IOB1, IOB2, BIOES, BMES or BILOU all become IOB2. Comments, -DOCSTART- lines,
    and CoNLL-U's ranges and empty nodes are no words.
    """

    outputs = "tags"
    implies = {"model": {"tie": False, "bias": True}, "objective": "tagging", "task": "tagging"}  # noqa: RUF012

    word: int | None = lmloom.option(None, "Its column: the first after any numbers.", at_least=1)
    tag: int | None = lmloom.option(None, "Its column: the last, or CoNLL-U's UPOS.", at_least=1)
    scheme: Literal["auto", "plain"] = lmloom.option(
        "auto", '"plain" takes B-X and I-X for ordinary tags, not entities.'
    )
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
        blocks, second = self._blocks(source)
        if not (sentences := _without_comments(blocks)):
            return
        first = sentences[0][0]
        numbered = len(first.cells) > 2 and all(map(_is_numbered, sentences))
        word = self.word or (2 if numbered or second else 1)
        tag = self.tag or (4 if numbered and len(first.cells) == _CONLLU else len(first.cells))
        for number, cells in itertools.chain(*sentences):
            if problem := _flaw(cells, first, word, tag):
                raise lmloom.LmloomError(f"{source.name}, line {number}: {problem}")
        if self.tag is None and (doubt := _doubt(sentences, word, tag)):
            warnings.warn(f"{source.name}: {doubt}", stacklevel=1)
        for lines in sentences:
            lines = [line for line in lines if not numbered or line.cells[0].isdecimal()]
            texts, tags = (tuple(line.cells[n - 1] for line in lines) for n in (word, tag))
            numbers = tuple(line.number for line in lines)
            yield lmloom.Example(texts, tags, file=source.name, lines=numbers)

    def _blocks(self, source: lmloom.Source) -> tuple[list[list[Line]], bool]:
        """The runs of lines, and whether a header puts the words second.

        Where tabs separate the columns, a word may hold a space.
        """
        with source.open(self.encoding) as file:
            written = list(file)
        texts = ["" if _BREAK.match(text) else text.strip(" \t\n") for text in written]
        words = [text for text in texts if text and not text.startswith("#")]
        tabbed = 2 * sum("\t" in text for text in words) > len(words)
        lines = [
            Line(number, re.split(" *\t[ \t]*" if tabbed else "[ \t]+", text) if text else [])
            for number, text in enumerate(texts, 1)
        ]
        _restore_blank_words(lines, written)
        first = next((line for line in lines if line.cells), None)
        header = first and _HEADER.fullmatch("\t".join(first.cells))
        if first and header:
            lines.remove(first)
        by_id = header and str(header[1]).lower().startswith("sent")  # A new id is a new sentence.
        runs = itertools.groupby(lines, lambda line: line.cells[:1] if by_id else bool(line.cells))
        return [list(run) for filled, run in runs if filled], bool(header and header[1])


def _restore_blank_words(lines: list[Line], written: list[str]) -> None:
    """A word that is a space went with the separators. Its line has a tag, and one cell too few."""
    words = [line for line in lines if line.cells and line.cells[0][0] != "#"]
    for width, _ in collections.Counter(len(line.cells) for line in words).most_common(1):
        tags = {line.cells[-1] for line in words if len(line.cells) == width}
        for number, cells in (line for line in words if len(line.cells) == width - 1):
            before = _BEFORE_A_BLANK.match(written[number - 1])
            if before and (cells[-1] in tags or _ANY_SCHEME.fullmatch(cells[-1])):
                cells.insert(1 if before[1] else 0, " ")


def _without_comments(blocks: list[list[Line]]) -> list[list[Line]]:
    """Before a sentence, "#" starts a comment, unless it is shaped and tagged like a word."""
    words = [line.cells for block in blocks for line in block if line.cells[0][0] != "#"]
    width, tags = len(words[0]) if words else 0, {cells[-1] for cells in words}

    def is_comment(line: Line) -> bool:
        tagged = line.cells[-1] in tags or _ENTITY_TAG.fullmatch(line.cells[-1])
        return line.cells[0][0] == "#" and not (len(line.cells) == width and tagged)

    return [kept for block in blocks if (kept := [*itertools.dropwhile(is_comment, block)])]


def _is_numbered(lines: list[Line]) -> bool:
    """Whether the first column counts the words, apart from CoNLL-U's 1-2 and 2.1."""
    counts = [line.cells[0] for line in lines if not re.fullmatch(r"\d+[-.]\d+", line.cells[0])]
    return any(counts == [str(n + first) for n in range(len(counts) or 1)] for first in (0, 1))


def _flaw(cells: list[str], first: Line, word: int, tag: int) -> str | None:
    if len(cells) != len(first.cells):
        return (
            f"it has {len(cells)} columns, and line {first.number} has {len(first.cells)}. "
            'A title or a comment starts with "#", and stands before a sentence.'
        )
    if word == tag or max(word, tag) > len(cells):
        return (
            f"expected a word in column {word} and its tag in column {tag + (word == tag)}, "
            'between tabs or spaces. See data.word and data.tag. A title needs a "#" before it.'
        )
    return None


def _doubt(sentences: list[list[Line]], word: int, tag: int) -> str | None:
    """Why the tags may be in another column. CoNLL-2003's phrase chunks are seldom wanted."""
    cells = (line.cells for line in itertools.chain(*sentences))
    columns = dict(enumerate(map(set, zip(*cells, strict=True)), 1))
    rivals = [
        number
        for number, values in columns.items()
        if all(map(_ANY_SCHEME.fullmatch, values)) and not all(map(_CHUNK_TAG.fullmatch, values))
    ]
    words, tags = columns[word], columns[tag]
    wordy = len(tags) > 2 * len(words) + 2 or len(tags) > max(0.8 * len(words), 50)
    if rivals in ([], [tag]) and (not wordy or tag in rivals):
        return None
    shown = (
        f"column {number} has {', '.join(sorted(columns[number])[:3])}"
        for number in sorted({*(rivals or [word]), tag})
    )
    return (
        f"the tags are read from column {tag}, but {' and '.join(shown)}. Set data.tag to the "
        f"column that you mean, and data.word if the words are not in column {word}."
    )


def _in_iob2(example: lmloom.Example) -> lmloom.Example:
    """An entity begins where it says so, or where there is none of its type to go on with."""
    tags, inside = [], None
    for index, tag in enumerate(example.targets):
        if not _ANY_SCHEME.fullmatch(tag):
            raise lmloom.LmloomError(
                f'{example.place(index)}: "{tag}" is no entity tag like the others, such as B-PER '
                'or O. For other tags, set data.scheme = "plain".'
            )
        start, kind = tag[0].upper(), tag[2:]
        goes_on = start in "IMEL" and kind.casefold() == inside
        tags.append("O" if start == "O" else f"{'I' if goes_on else 'B'}-{kind}")
        inside = kind.casefold() if start in "BIM" else None
    return attrs.evolve(example, targets=tuple(tags))
