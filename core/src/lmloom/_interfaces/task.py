"""What a model that learns from examples is for."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from lmloom._interfaces.example import Example
from lmloom._interfaces.part import Part

if TYPE_CHECKING:
    from lmloom._api.model import Model
    from lmloom._config.spec import Spec

Input = str | tuple[str, ...]
"""A text as its user typed it, or a pair of them."""


class Task(Part):
    """Gives `predict` its answers and `eval` its figures, whichever objective trained the model."""

    kind = "task"

    reader: ClassVar[str]
    """The data type that `eval` reads files with, if the model was not trained here."""

    slow: bool = False
    """Training leaves its figures out, unless `train.metric` is one of them."""

    @abc.abstractmethod
    def predict(self, model: Model, inputs: Sequence[Input]) -> list[dict[str, Any]]:
        """An answer for each input, ready for JSON."""

    @abc.abstractmethod
    def figures(
        self, model: Model, examples: Sequence[Example], log_probs: Sequence[Tensor]
    ) -> dict[str, Any]:
        """If the head has labels, `log_probs` has [targets, labels] for each example."""

    @abc.abstractmethod
    def metrics(self, spec: Spec) -> Sequence[str]:
        """The figures that training may maximise. It follows the first, which may be "loss"."""

    def example(self, spec: Spec, text: Input) -> Example:
        """An input as an example with no targets."""
        return Example(text)
