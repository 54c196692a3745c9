"""Contexts, each with the text to follow it: sources and translations, prompts and answers."""

import contextlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import lmloom
from lmloom_data.columns import Columns
from lmloom_data.headers import SUFFIXES
from lmloom_data.options import without_readmes


def _default(side: int, column: str) -> Callable[["Pairs"], str]:
    """The suffix of one side's training files, if they have two that could be languages."""

    def default(pairs: "Pairs") -> str:
        suffixes = [*dict.fromkeys(lmloom.Source(str(p)).suffix for p in pairs.train.patterns)]
        languages = [s[1:] for s in suffixes if re.fullmatch(r"\.[\w-]+", s) and s not in SUFFIXES]
        return languages[side] if len(suffixes) == len(languages) == 2 else column

    return default


@attrs.frozen(kw_only=True)
class Pairs(Columns):
    """Two line-aligned files, the source's first, or two columns of CSV, JSON or Parquet.

    Aligned files whose names differ in the suffix alone find each other: after training on
    ["train.de", "train.en"], "test.de" is enough.
    """

    outputs = "tokens"
    implies = {"objective": "mle", "task": "translation"}  # noqa: RUF012

    unlabelled: Any = attrs.field(default=None, init=False, repr=False)
    source: str = lmloom.option(_default(0, "source"), "Its column, or its files' suffix.")
    target: str = lmloom.option(_default(1, "target"), "The target's column, or its suffix.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.source.casefold() == self.target.casefold():
            raise ValueError("source and target must differ")

    @property
    def given(self) -> Mapping[str, str]:
        return {self.source: "data.source"}

    @property
    def columns(self) -> Mapping[str, str]:
        return {**self.given, self.target: "data.target"}

    @property
    def _suffixes(self) -> list[str]:
        return [f".{self.source}".lower(), f".{self.target}".lower()]

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        sources = without_readmes(sources, strict=self.strict)
        if all(file.suffix in self._suffixes for file in sources):
            for source, target in _by_suffix(sources, self._suffixes):
                yield from self._aligned(source, target)
        elif self._are_tables(sources):
            for source in sources:
                for record in self.with_texts(source, self.columns):
                    context, answer = map(record.text, self.columns)
                    yield lmloom.Example(context, answer, file=source.name, lines=(record.line,))
        elif len(sources) == 2 and self._were_listed(sources):
            yield from self._aligned(*sources)
        else:
            raise lmloom.LmloomError(
                f"{sources[0].name} could be a source or a target. List two files in order, or "
                "give their suffixes as data.source and data.target."
            )

    def ignored_fields(self, sources: Sequence[lmloom.Source]) -> Collection[str]:
        sources = without_readmes(sources, strict=self.strict)
        return super().ignored_fields(sources) if self._are_tables(sources) else ()

    def _are_tables(self, sources: Sequence[lmloom.Source]) -> bool:
        if all(file.suffix in self._suffixes for file in sources):
            return False
        return len(sources) == 1 or not self.header or any(map(self.is_table, sources))

    def _were_listed(self, sources: Sequence[lmloom.Source]) -> bool:
        """A folder or a glob gives files in the alphabet's order, which says nothing."""
        for files in (self.train, self.validation, self.test):
            if not isinstance(files, float | int) and len(files.patterns) == 1:
                with contextlib.suppress(lmloom.LmloomError):  # They may have gone since training.
                    if without_readmes(files.sources(), strict=self.strict) == sources:
                        return False
        return True

    def _aligned(self, source: lmloom.Source, target: lmloom.Source) -> Iterator[lmloom.Example]:
        sides = self._in_step(source, target)
        for line, pair in enumerate(itertools.zip_longest(*sides, fillvalue=""), 1):
            context, answer = map(str.strip, pair)
            if line == 1 and "\t" in context and "\t" in answer:
                raise lmloom.LmloomError(
                    f"{source.name} and {target.name} look like tables, not aligned texts. "
                    "Name their columns as data.source and data.target, or set "
                    "data.header = false."
                )
            if context and answer:
                yield lmloom.Example((context,), (answer,), file=source.name, lines=(line,))
            elif context or answer:
                blank, other = (target, source) if context else (source, target)
                raise lmloom.LmloomError(
                    f"{blank.name}, line {line}: it is blank, but not in {other.name}"
                )

    def _in_step(self, source: lmloom.Source, target: lmloom.Source) -> list[Iterator[str]]:
        """The lines of both. A stray carriage return ends one only if that makes them as many."""

        def lines(file: lmloom.Source, at_returns: bool) -> Iterator[str]:
            for line in file.lines(self.encoding):
                yield from line.split("\r") if at_returns else [line]

        for at_returns in (False, True):
            if _length(lines(source, at_returns)) == _length(lines(target, at_returns)):
                return [lines(source, at_returns), lines(target, at_returns)]
        lengths = [_length(lines(file, False)) for file in (source, target)]
        shorter, longer = (source, target) if lengths[0] < lengths[1] else (target, source)
        raise lmloom.LmloomError(
            f"{longer.name}, line {min(lengths) + 1}: {shorter.name} ends before it. Aligned "
            f"files need as many lines, and these have {lengths[0]:,} and {lengths[1]:,}."
        )


def _length(lines: Iterator[str]) -> int:
    """Blank lines at the end do not count."""
    return max((number for number, line in enumerate(lines, 1) if line.strip()), default=0)


def _by_suffix(sources: Sequence[lmloom.Source], suffixes: list[str]) -> list[list[lmloom.Source]]:
    """One file of each side make a pair. Otherwise each file goes with its namesake."""
    sides = [[file for file in sources if file.suffix == suffix] for suffix in suffixes]
    if len(sides[0]) == len(sides[1]) == 1:
        return [sides[0] + sides[1]]
    contexts = dict.fromkeys(_with_suffix(file, suffixes[0]) for file in sources)
    return [[file, _with_suffix(file, suffixes[1])] for file in contexts]


def _with_suffix(source: lmloom.Source, suffix: str) -> lmloom.Source:
    if source.suffix == suffix:
        return source
    packed = source.compression
    return lmloom.Source(f"{Path(source.name.removesuffix(packed)).with_suffix(suffix)}{packed}")
