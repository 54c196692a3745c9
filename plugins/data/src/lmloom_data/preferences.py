"""Prompts, each with an answer that was chosen over another."""

import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

import lmloom
from lmloom_data.chat import conversation, turns
from lmloom_data.columns import Columns

_NO_PROMPT = "there is no prompt among {}. If one of them is, name it as data.prompt."


@attrs.frozen(kw_only=True)
class Preferences(Columns):
    """A prompt, a chosen answer and a rejected one, in JSON, CSV, TSV or Parquet.

    Without a prompt's column, the prompt is the whole words that the two answers start with. A
    pair of equal answers says nothing, and is left out. An empty answer is one that ends at once.
    Both get a warning with their lines.

    Any of the three may be a list of messages, and the record is then a conversation.
    """

    outputs, answers = "tokens", 2
    implies = {"objective": "dpo"}  # noqa: RUF012

    unlabelled: Any = attrs.field(default=None, init=False, repr=False)
    prompt: str = lmloom.option("prompt", "Its column.")
    chosen: str = lmloom.option("chosen", "The better answer's.")
    rejected: str = lmloom.option("rejected", "The other's.")
    empty_answers: Literal["warn", "keep", "skip"] = lmloom.option(
        "warn", 'What becomes of a pair with one. "warn" keeps it too.'
    )
    chat: bool = lmloom.option(False, "Read plain texts as a user's message and its answers, too.")

    @property
    def paired(self) -> bool:
        return True

    @property
    def given(self) -> Mapping[str, str]:
        return {self.chosen: "data.chosen", self.rejected: "data.rejected"}

    def inputs(self, source: lmloom.Source) -> Iterator[tuple[str, ...]] | None:
        """Each row's chosen answer, and then its rejected one."""
        if not self.is_table(source):
            return None
        rows = self._rows(source, empty_rows=True)
        return ((row.texts[0], answer) for row in rows for answer in row.targets)

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for source in sources:
            equal: list[int] = []
            empty: list[int] = []
            for example in self._rows(source):
                chosen, rejected = example.targets
                if chosen == rejected:
                    equal.append(example.lines[0])
                    continue
                is_empty = not (chosen.strip() and rejected.strip())
                if is_empty and self.empty_answers == "warn":
                    empty.append(example.lines[0])
                if not (is_empty and self.empty_answers == "skip"):
                    yield example
            _warn(source, equal, "the answers are equal, so the pair is left out")
            _warn(source, empty, "an answer is empty")

    def _rows(self, source: lmloom.Source, empty_rows: bool = False) -> Iterator[lmloom.Example]:
        optional = self.header and self.prompt == "prompt"
        columns = self.given if optional else {self.prompt: "data.prompt", **self.given}
        first = None
        for record in self.records(source, columns, empty_rows=empty_rows):
            names = (self.prompt, self.chosen, self.rejected)
            if self.chat or any(isinstance(record.get(name), list | Mapping) for name in names):
                yield self._conversation(source, record)
                continue
            answers = [record.text(self.chosen), record.text(self.rejected)]
            first = first or record
            if self.prompt in first or self.prompt in record:
                first.text(self.prompt)  # If one row has a prompt, all must.
                prompt = record.text(self.prompt)
            else:
                prompt = _common_words(*answers)
                answers = [answer.removeprefix(prompt) for answer in answers]
                if record is first and not prompt and len(record.fields) > 2:
                    _warn(source, [record.line], _NO_PROMPT.format(", ".join(record.fields)))
            yield lmloom.Example((prompt,), (*answers,), file=source.name, lines=(record.line,) * 2)

    def _conversation(self, source: lmloom.Source, record: lmloom.Record) -> lmloom.Conversation:
        """Answers that repeat the messages before them need no prompt beside them."""
        one, other = (turns(record, name, "assistant") for name in (self.chosen, self.rejected))
        pairs = zip(one[:-1], other[:-1], strict=False)
        shared = [a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        named = "conversations" if "conversations" in record else self.prompt  # as in ShareGPT
        answers = [one[len(shared) :], other[len(shared) :]]
        whole = any(isinstance(each, Mapping) and each.get("role") == "user" for each in shared)
        return conversation(
            source, record, shared if whole else turns(record, named, "user") + shared, answers
        )


def _common_words(one: str, other: str) -> str:
    """It stops before a space, as a tokenizer would. Text without spaces may stop anywhere."""
    pairs = zip(f"{one} ", f"{other} ", strict=False)
    common = "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    words = re.match(r"(?s).*\s", common)
    return words[0].rstrip() if words else "" if common.isascii() else common


def _warn(source: lmloom.Source, lines: list[int], problem: str) -> None:
    if lines:
        more = f" and {len(lines) - 5:,} more" if lines[5:] else ""
        unit = "row" if source.is_columnar else "line"
        place = f"{unit}{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:5]))}{more}"
        warnings.warn(f"{source.name}, {place}: {problem}", stacklevel=1)
