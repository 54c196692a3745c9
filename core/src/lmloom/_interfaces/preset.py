"""Presets fill in what a spec leaves out, so that the core names no default part."""

import abc
from collections.abc import Mapping
from typing import Any

import attrs

from lmloom._interfaces.budget import Budget
from lmloom._interfaces.part import Part


@attrs.frozen(kw_only=True)
class Statistics:
    """The size of `data.train`, before any held-out fraction is cut from it.

    `longest` is about the bytes of the longest example in any split, and 0 for running text.
    """

    bytes: int
    characters: int
    documents: int
    longest: int = 0


class Preset(Part):
    """A tuned starting point. Implement `fill`."""

    kind = "preset"

    @abc.abstractmethod
    def fill(self, corpus: Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
        """A partial spec, over which the user's own, `given`, will be laid.

        `given` is not yet checked, so it may hold anything. The first call is for a nominal
        corpus, which lets a wrong spec be refused before any data is read.
        """

    def plan(self, corpus: Statistics, given: Mapping[str, Any], budget: Budget) -> dict[str, Any]:
        """As `fill`, for a spec with a budget. The core then fits the steps to that.

        A `train.steps` or `train.epochs` that it gives is the most that the corpus is good for.
        """
        tables = self.fill(corpus, given)
        train = {k: v for k, v in tables.get("train", {}).items() if k not in ("steps", "epochs")}
        return tables | {"train": train}
