"""The plan that a user's budget gets, in place of a trial's, and with factors for its sizes."""

from collections.abc import Mapping
from typing import Any

import attrs

import lmloom


@attrs.frozen
class ScaledPlan(lmloom.Preset):
    """The default preset, which here plans for the lowest loss even in a trial.

    Each option changes one planned size and leaves the others, so it holds at any budget.
    """

    bfloat16: bool = lmloom.option(False, "Plan as a time does on a processor that has it.")
    batch: float = lmloom.option(1.0, "Multiplies the tokens of a step.", above=0)
    context: float = lmloom.option(1.0, "Multiplies the context, and divides the rows.", above=0)
    vocabulary: float = lmloom.option(1.0, "Multiplies the size of the vocabulary.", above=0)
    width: float = lmloom.option(1.0, "Multiplies the width, in steps of 8 for each head.", above=0)
    more_layers: int = lmloom.option(0, "Is added to the layers. One always remains.")
    table: float = lmloom.option(1.0, "Multiplies the rows of the table of n-grams.", above=0)

    def fill(self, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
        return _default().fill(corpus, given)

    def vary(self, tables: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        return _default().vary(tables, given)

    def plan(
        self, corpus: lmloom.Statistics, given: Mapping[str, Any], budget: lmloom.Budget
    ) -> dict[str, Any]:
        budget = attrs.evolve(budget, for_trial=False, bfloat16=self.bfloat16)
        tables = _default().plan(corpus, given, budget)
        model, encoder = tables["model"], tables["encoder"]
        _scale(tables["train"], "batch_size", self.batch / self.context)
        _scale(model, "context", self.context)
        _scale(tables["tokenizer"], "vocab_size", self.vocabulary)
        _scale(model.get("embedding", {}), "rows", self.table)
        _scale(encoder, "width", self.width, multiple=8 * encoder.get("heads", 2))
        encoder["layers"] = max(encoder["layers"] + self.more_layers, 1)
        return tables


def _default() -> lmloom.Preset:
    preset: lmloom.Preset = lmloom.get("preset", "default")()
    return preset


def _scale(table: dict[str, Any], key: str, factor: float, multiple: int = 1) -> None:
    if key in table:
        table[key] = multiple * max(round(table[key] * factor / multiple), 1)


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("preset", "scaled-plan", ScaledPlan)
