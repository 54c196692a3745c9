"""Data that comes as examples, each with its own right answer."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from lmloom._errors import LmloomError
from lmloom._interfaces.data import Data
from lmloom._interfaces.source import Files, Source

if TYPE_CHECKING:
    from lmloom._config.spec import Spec


def _strings(value: str | Iterable[str]) -> tuple[str, ...]:
    strings = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(string, str) for string in strings):
        raise LmloomError(f"expected a string or several, got {str(value)[:60]}")
    return strings


def _files(value: object) -> Files | None:
    return None if value is None else Files.parse(value)


@attrs.frozen
class Example:
    """One text or a pair, and its label; words, and a tag for each; or a context and its answers.

    An example to predict has no `targets`. `lines` says where each target stands in `file`.
    `fields` has the whole record that it came from, if its reader keeps that.
    """

    texts: tuple[str, ...] = attrs.field(converter=_strings)
    targets: tuple[str, ...] = attrs.field(default=(), converter=_strings)
    file: str = attrs.field(default="", eq=False, kw_only=True)
    lines: tuple[int, ...] = attrs.field(default=(), eq=False, kw_only=True)
    fields: Mapping[str, Any] = attrs.field(factory=dict, eq=False, kw_only=True, repr=False)

    def place(self, target: int = 0) -> str:
        if not self.lines:
            return str(self.texts)[:60]
        has_rows = Source(self.file).is_columnar or self.file == str(Files(table=()))
        return f"{self.file}, {'row' if has_rows else 'line'} {self.lines[target]}"


@attrs.frozen(kw_only=True)
class ExampleData(Data):
    """Reads a format of examples. Implement `examples`, and say what their `outputs` are."""

    has_examples = True

    outputs: ClassVar[str]
    """What the targets are: "tokens", "labels", "tags", or whatever another head `takes`."""

    answers: ClassVar[int] = 1
    """How many each context has, if the outputs are tokens."""

    implies: ClassVar[Mapping[str, Any]] = {}
    """Tables that such data calls for, such as its task. They yield to the user's own alone."""

    stream: bool = attrs.field(default=False, init=False, repr=False)
    unlabelled: Files | None = attrs.field(
        default=None,
        converter=_files,
        metadata={"help": "More to train on, a text per line, for a teacher to label."},
    )

    @abc.abstractmethod
    def examples(self, sources: Sequence[Source]) -> Iterator[Example]:
        """The examples of one split, the same on every call."""

    @property
    def paired(self) -> bool:
        """Whether each label belongs to two texts."""
        return False

    def labels(self, found: Sequence[str]) -> Sequence[str]:
        """The labels of a new head, given those in the training files."""
        return found

    def read(self, sources: Sequence[Source]) -> Iterator[str]:
        return map(self.text_of, self.examples(sources))

    def text_of(self, example: Example) -> str:
        """What a tokenizer is fitted on, and what a split by fraction weighs."""
        if self.outputs == "tags":
            return "".join(f" {word}" for word in example.texts)
        answers = example.targets if self.outputs == "tokens" else ()
        return "\n".join(example.texts + answers)

    def conflicts(self, spec: Spec) -> Iterable[str]:
        if spec.head.takes != self.outputs:
            yield f"it has {self.outputs} to predict, and the head predicts {spec.head.outputs}"
        if spec.objective.masked:
            yield 'a masked model learns from running text. Read it with type = "text".'
        if self.unlabelled and not (spec.objective.has_teacher and spec.task):
            yield "`unlabelled` needs a task, and an objective with a teacher"
