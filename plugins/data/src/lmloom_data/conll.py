"""Tagged words, one to a line."""

import collections
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import attrs

import lmloom
from lmloom_data.headers import has_tagged_words
from lmloom_data.options import encoding_option, without_readmes

_ENTITY_TAG = re.compile(r"[BIESLU]-.+|O", re.IGNORECASE)
_ANY_SCHEME = re.compile(r"[BIMESLUW]-.+|O", re.IGNORECASE)
_CHUNK_TAG = re.compile(r"[BIES]-([NVP]P|ADJP|ADVP|SBAR|PRT|CONJP|INTJ|LST|UCP|[NVP]C)|O")
_BEFORE_A_BLANK = re.compile(r"(\d+[ \t])?[ \t]")
_HEADER = re.compile(
    r"((?:id|sent\w*(?: #)?)\t)?(words?|tokens?|form|text)\t(.*[\t ])?(tags?|labels?|ner|u?pos)"
    r"(?P<more>\t.*)?",
    re.IGNORECASE,
)
_WEIGHT = re.compile(r"(loss_|sample_)?(weights?|mask)", re.IGNORECASE)
_BREAK = re.compile(r"\s*(-DOCSTART-|$)", re.IGNORECASE)
_CONLLU = 10  # columns


class Line(NamedTuple):
    number: int
    cells: list[str]


class Layout(NamedTuple):
    """The sentences of a file, the columns that are read, and the names in any header."""

    sentences: list[list[Line]]
    word: int
    tag: int
    names: list[str]

    @property
    def unread(self) -> list[str]:
        width = len(self.sentences[0][0].cells) if self.sentences else 0
        names = self.names or [f"column {number + 1}" for number in range(width)]
        return [name for number, name in enumerate(names, 1) if number not in (self.word, self.tag)]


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
    strict: bool = lmloom.option(True, "If false, doubtful columns are not refused.")

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for source in without_readmes(sources, strict=self.strict):
            sentences, word, tag, _ = self._layout(source)
            starts = {line.cells[tag - 1][:2].upper() for line in itertools.chain(*sentences)}
            has_entities = self.scheme == "auto" and starts & {"B-", "I-", "S-", "U-"}
            for lines in sentences:
                texts, tags = ([line.cells[n - 1] for line in lines] for n in (word, tag))
                numbers = tuple(line.number for line in lines)
                example = lmloom.Example(texts, tags, file=source.name, lines=numbers)
                yield _in_iob2(example) if has_entities else example

    def labels(self, found: Sequence[str]) -> Sequence[str]:
        """Any type of entity may begin and go on, whether or not it did in training."""
        if self.scheme == "plain" or not all(map(_ENTITY_TAG.fullmatch, found)):
            return found
        types = {tag[2:].casefold(): tag[2:] for tag in found if tag != "O"}
        return ["O", *(f"{start}-{types[key]}" for key in sorted(types) for start in "BI")]

    def inputs(self, source: lmloom.Source) -> None:
        if has_tagged_words(source, self.encoding):
            raise lmloom.LmloomError(
                f"{source.name} has a word on each line, and a tagger takes a text on each. `eval` "
                'reads such a file. For `predict` to read plain lines, set data.field = "".'
            )

    def ignored_fields(self, sources: Sequence[lmloom.Source]) -> Collection[str]:
        sources = without_readmes(sources, strict=self.strict)
        return dict.fromkeys(name for source in sources for name in self._layout(source).unread)

    def _layout(self, source: lmloom.Source) -> Layout:
        blocks, header = self._blocks(source)
        if not (sentences := _without_comments(blocks)):
            return Layout([], 1, 2, [])
        first = sentences[0][0]
        numbered = len(first.cells) > 2 and all(map(_is_numbered, sentences))
        last = len(first.cells) - ((header["more"] or "").count("\t") if header else 0)
        word = self.word or (2 if numbered or (header and header[1]) else 1)
        tag = self.tag or (4 if numbered and len(first.cells) == _CONLLU else last)
        for number, cells in itertools.chain(*sentences):
            if problem := _flaw(cells, first, word, tag):
                raise lmloom.LmloomError(f"{source.name}, line {number}: {problem}")
        names = header[0].split("\t") if header else []
        words = [
            [n for n in lines if not numbered or n.cells[0].isdecimal()] for lines in sentences
        ]
        layout = Layout(words, word, tag, names if len(names) == len(first.cells) else [])
        if self.strict and self.tag is None:
            doubt = _unused_weights(layout) or _doubt(sentences, word, tag)
            if doubt:
                raise lmloom.LmloomError(f"{source.name}: {doubt}")
        return layout

    def _blocks(self, source: lmloom.Source) -> tuple[list[list[Line]], re.Match[str] | None]:
        """The runs of lines, and any header.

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
        header = _HEADER.fullmatch("\t".join(first.cells)) if first else None
        if header and header["more"] and not self.strict:
            header = None
        if first and header:
            lines.remove(first)
        by_id = header and str(header[1]).lower().startswith("sent")  # A new id is a new sentence.
        runs = itertools.groupby(lines, lambda line: line.cells[:1] if by_id else bool(line.cells))
        return [list(run) for filled, run in runs if filled], header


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


def _unused_weights(layout: Layout) -> str | None:
    if name := next(filter(_WEIGHT.fullmatch, layout.unread), None):
        return (
            f'"{name}" bears on what is learned, and cannot be used. To go without it, set '
            f"data.tag = {layout.tag}."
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
    scores = all(re.fullmatch(r"[\d.]+", tag) for tag in tags) and "." in "".join(tags)
    if rivals in ([], [tag]) and (not (wordy or scores) or tag in rivals):
        return None
    shown = (
        f"column {number} has {', '.join(sorted(columns[number])[:3])}"
        for number in sorted({*(rivals or [word]), tag})
    )
    return (
        f"the tags would be read from column {tag}, but {' and '.join(shown)}. Set data.tag to the "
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
