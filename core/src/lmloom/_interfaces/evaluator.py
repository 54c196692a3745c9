"""Tests that `eval` runs on files which are not plain text."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lmloom._interfaces.part import Part
from lmloom._interfaces.source import Source

if TYPE_CHECKING:
    from lmloom._api.model import Model


class Evaluator(Part):
    """Takes over `eval MODEL FILE` for one format. Implement `accepts` and `evaluate`."""

    kind = "evaluator"

    @abc.abstractmethod
    def accepts(self, source: Source) -> bool:
        """Whether a file is of its format. Any file may come, so look at its start alone."""

    @abc.abstractmethod
    def evaluate(self, model: Model, sources: Sequence[Source]) -> dict[str, Any]:
        """The figures, over all of `sources`."""
