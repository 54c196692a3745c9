"""Contexts, each with the text to follow it: sources and translations, prompts and answers."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import lmloom
from lmloom_data.columns import Columns, filled


@attrs.frozen(kw_only=True)
class Pairs(Columns):
    """Two line-aligned files, the source's first, or two columns of CSV, TSV or JSON Lines.

    Aligned files whose names differ in the suffix alone find each other: after training on
    ["train.de", "train.en"], "test.de" is enough.
    """

    outputs = "tokens"
    implies = {"objective": "mle", "task": "translation"}  # noqa: RUF012

    unlabelled: Any = attrs.field(default=None, init=False, repr=False)
    source: str = lmloom.option(
        lambda self: "source" if self.header else "1", "Its column, or its files' suffix."
    )
    target: str = lmloom.option(lambda self: "target" if self.header else "2", "The same.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.source.casefold() == self.target.casefold():
            raise ValueError("source and target must differ")

    @property
    def given(self) -> Mapping[str, str]:
        return {self.source: "data.source"}

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        if aligned := self._by_suffix(sources):
            for source, target in aligned:
                yield from self._aligned(source, target)
        elif len(sources) % 2 or not self.header or any(map(self.is_table, sources)):
            for source in sources:
                yield from self._columns(source)
        else:
            for source, target in zip(sources[::2], sources[1::2], strict=True):
                yield from self._aligned(source, target)

    def _by_suffix(self, sources: Sequence[lmloom.Source]) -> list[tuple[lmloom.Source, ...]]:
        named = [f".{self.source}".lower(), f".{self.target}".lower()]
        trained = [lmloom.Source(str(path)) for path in self.train.patterns[:2]]
        siblings = len({_with_suffix(each, "").name for each in trained}) == 1
        for suffixes in (named, [each.suffix for each in trained if siblings]):
            if len(set(suffixes)) == 2 and all(each.suffix in suffixes for each in sources):
                pairs = (tuple(_with_suffix(each, s) for s in suffixes) for each in sources)
                found = list(dict.fromkeys(pairs))
                # Two files that are not namesakes pair up as they were given, if that is in order.
                in_order = [each.suffix for each in sources] == suffixes * (len(sources) // 2)
                return [*zip(sources[::2], sources[1::2], strict=True)] if in_order else found
        return []

    def _columns(self, source: lmloom.Source) -> Iterator[lmloom.Example]:
        if self.header and not self.is_table(source):
            raise lmloom.LmloomError(
                f'{source.name} has no column "{self.source}", and no aligned file. Name its '
                "columns with data.source and data.target, or set data.header = false, or give "
                "two files."
            )
        for record in self.records(source, {**self.given, self.target: "data.target"}):
            context, answer = filled(record, self.source), filled(record, self.target)
            yield lmloom.Example((context,), (answer,), file=source.name, lines=(record.line,))

    def _aligned(self, source: lmloom.Source, target: lmloom.Source) -> Iterator[lmloom.Example]:
        if len(set(lengths := [self._length(source), self._length(target)])) > 1:
            shorter, longer = (source, target) if lengths[0] < lengths[1] else (target, source)
            raise lmloom.LmloomError(
                f"{longer.name}, line {min(lengths) + 1}: {shorter.name} ends before it. Aligned "
                f"files need as many lines, and these have {lengths[0]:,} and {lengths[1]:,}."
            )
        with source.open(self.encoding) as contexts, target.open(self.encoding) as answers:
            for line, pair in enumerate(itertools.zip_longest(contexts, answers, fillvalue=""), 1):
                context, answer = map(str.strip, pair)
                if context and answer:
                    yield lmloom.Example((context,), (answer,), file=source.name, lines=(line,))
                elif context or answer:
                    blank, other = (target, source) if context else (source, target)
                    raise lmloom.LmloomError(
                        f"{blank.name}, line {line}: it is blank, but not in {other.name}"
                    )

    def _length(self, source: lmloom.Source) -> int:
        """Blank lines at the end do not count."""
        with source.open(self.encoding) as file:
            return max((number for number, line in enumerate(file, 1) if line.strip()), default=0)


def _with_suffix(source: lmloom.Source, suffix: str) -> lmloom.Source:
    if source.suffix == suffix:
        return source
    packed = source.name[-3:] if source.name.lower().endswith(".gz") else ""
    return lmloom.Source(f"{Path(source.name.removesuffix(packed)).with_suffix(suffix)}{packed}")
