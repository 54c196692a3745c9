"""A sweep on a budget plans once, so that every arm and every seed gets the same steps."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

import lmloom
from lmloom_analysis.ledger import read_ledger
from lmloom_analysis.settings import Settings

_REPLANNED = ("train.budget", "preset", "data")  # Each value of these has a plan of its own.


@attrs.define
class Plans:
    """Timing never repeats. So a sweep that is run again takes its steps from its ledger."""

    spec: Any
    shared: Mapping[str, Any]
    folder: Path
    _made: dict[str, tuple[dict[str, Any], dict[str, Any]]] = attrs.Factory(dict)

    def check(self, cell: Mapping[str, Any]) -> tuple[dict[str, Any], Settings, Settings, Any]:
        """What `lmloom.check` finds, the overrides and the variant to train with, and the plan."""
        own = {key: value for key, value in cell.items() if key.startswith(_REPLANNED)}
        if repr(own) not in self._made:
            found = lmloom.check(self.spec, overrides=self.shared, variant=cell)
            if "plan" not in found:
                return found, self.shared, cell, None
            lengths = ("train.steps", "train.epochs")  # A budget that varies wins over them.
            shared = {k: v for k, v in self.shared.items() if not (v and k in lengths)}
            self._made[repr(own)] = self._planned(shared | own)
        overrides, plan = self._made[repr(own)]
        # The budget is among the overrides. On top of them it would set the pinned steps aside.
        variant = {key: value for key, value in cell.items() if key != "train.budget"}
        found = lmloom.check(self.spec, overrides=overrides, variant=variant)
        return found, overrides, variant, plan

    def _planned(self, overrides: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        baseline = lmloom.check(self.spec, overrides=overrides | {"train.steps": 1})["experiment"]
        earlier = []
        with contextlib.suppress(lmloom.LmloomError):
            plans = (entry.plan or {} for entry in read_ledger(self.folder))
            earlier = [plan["steps"] for plan in plans if plan.get("baseline") == baseline]
        (steps, *_) = earlier or [lmloom.check(self.spec, overrides=overrides)["plan"]["steps"]]
        return overrides | {"train.steps": steps}, {"baseline": baseline, "steps": steps}
