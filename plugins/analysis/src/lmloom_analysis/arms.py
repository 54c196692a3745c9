"""An arm is the runs that differ in their seeds alone."""

import difflib
import math
import statistics
from collections.abc import Collection, Sequence
from typing import Any

import attrs

import lmloom
from lmloom_analysis.metrics import direction, grouped, value
from lmloom_analysis.noise import Estimate, estimate
from lmloom_analysis.runs import LeftOut, Run
from lmloom_analysis.settings import shown


@attrs.define(eq=False)
class Arm:
    """It is the best of itself and its `rivals`. The fields after those come with ranking."""

    runs: list[Run]
    metric: str
    direction: str
    validation: Estimate
    rivals: Sequence["Arm"] = ()
    name: str = ""
    test: Estimate | None = None
    difference: float | None = None
    paired_difference: Estimate | None = None
    p_value: float | None = None
    verdict: str = "not ranked"

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def place(self) -> str:
        """Its sweep, or its first run."""
        return str(self.first.sweep or self.first.path)

    @property
    def badness(self) -> float:
        mean = self.validation.mean
        return -mean if self.direction == "higher" and math.isfinite(mean) else mean

    @property
    def tried(self) -> int:
        return 1 + len(self.rivals)

    @property
    def flops(self) -> float | None:
        return self.spent("flops") if all("flops" in run.spent for run in self.runs) else None

    @property
    def by_seed(self) -> dict[int, float]:
        return dict(zip((run.seed for run in self.runs), self.validation.values, strict=True))

    @property
    def benchmarks(self) -> dict[str, dict[str, Estimate]]:
        """By task and metric, over the seeds that have them."""
        found: dict[str, dict[str, list[float]]] = {}
        for task, figures in (each for run in self.runs for each in run.benchmarks.items()):
            for name, figure in figures.items():
                found.setdefault(task, {}).setdefault(name, []).append(figure)
        return {task: {k: estimate(v) for k, v in each.items()} for task, each in found.items()}

    def spent(self, what: str) -> float:
        return statistics.fmean(run.spent[what] for run in self.runs)

    def is_twin_of(self, other: "Arm") -> bool:
        """Known to be the same, which a bare class or another model under one name need not be."""
        ours, theirs = self.first, other.first
        unpinned = any(
            {"from", "teacher", "reward"} & {*key.split(".")} or str(setting).startswith("python:")
            for key, setting in ours.settings.items()
        )
        return not unpinned and (ours.settings, ours.code) == (theirs.settings, theirs.code)


def gather(runs: Sequence[Run], metric: str) -> tuple[list[Arm], list[LeftOut]]:
    """Each sweep has its own arms. A seed counts once, as a copy of a run is no new evidence."""
    arms, repeats, better = [], [], direction(runs, metric)
    for alike in grouped(runs, lambda run: str((run.sweep, run.cell, run.settings, run.code))):
        by_seed = grouped(sorted(alike, key=lambda run: run.seed), lambda run: run.seed)
        for first, *rest in by_seed:
            repeats += [LeftOut(str(r.path), "repeated", f"it repeats {first.path}") for r in rest]
        kept = [same[0] for same in by_seed]
        figures = estimate([value(run.figures, metric) for run in kept])
        arms.append(Arm(kept, metric, better, figures))
    return arms, repeats


def best_over(arms: Sequence[Arm], keys: Collection[str]) -> list[Arm]:
    """Of the arms that differ in `keys` alone, the best on validation data."""

    keys = [key.removesuffix(".type") for key in keys]  # A type brings its options.

    def rest(arm: Arm) -> str:
        # What a sweep varies may bring other settings with it, as a width brings its heads.
        run = arm.first
        varied = all(any(_under(each, [key]) for each in run.cell) for key in keys)
        own = run.cell if varied else run.settings
        return str((run.sweep, {k: v for k, v in own.items() if not _under(k, keys)}))

    ranked = (sorted(each, key=lambda arm: arm.badness) for each in grouped(arms, rest))
    return [attrs.evolve(best, rivals=others) for best, *others in ranked]


def refuse_unknown(keys: Collection[str], runs: Sequence[Run]) -> None:
    known = {key for run in runs for key in run.settings}
    for key in keys:
        if not any(_under(each, [key]) for each in known):
            near = "".join(
                f' Did you mean "{k}"?' for k in difflib.get_close_matches(key, known, 1)
            )
            raise lmloom.LmloomError(f'no run has a setting "{key}".{near}')


def _under(key: str, tables: Collection[str]) -> bool:
    return any(key == each or key.startswith((f"{each}.", f"{each}[")) for each in tables)


def name_arms(arms: Sequence[Arm], columns: Sequence[str]) -> None:
    """As briefly as tells them apart: by what their sweeps vary, their settings, or their place."""
    one_sweep = all(arm.first.sweep and arm.place == arms[0].place for arm in arms)
    cells = [arm.first.cell for arm in arms]
    varied = [key for key in cells[0] if any(cell.get(key) != cells[0][key] for cell in cells)]
    keys = varied if one_sweep else columns
    for arm in arms:
        own = arm.first.cell if one_sweep else arm.first.settings
        arm.name = ", ".join(_brief(key, own[key]) for key in keys if key in own)
    for namesakes in grouped(arms, lambda arm: arm.name):
        for arm in namesakes if len(namesakes) > 1 or not namesakes[0].name else ():
            arm.name = f"{arm.place}: {arm.name}".removesuffix(": ")


def _brief(key: str, setting: Any) -> str:
    """A name speaks for itself, and a number needs its key."""
    named = isinstance(setting, str | dict | list)
    return shown(setting) if named else f"{key.rpartition('.')[2]} {shown(setting)}"
