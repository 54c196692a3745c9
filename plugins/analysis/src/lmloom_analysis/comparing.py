"""Ranks runs on validation data, and says how far the ranking can be trusted."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

import lmloom
from lmloom_analysis import arms, edges, metrics, noise
from lmloom_analysis.arms import Arm
from lmloom_analysis.notebook import Ranking
from lmloom_analysis.runs import LeftOut, Paths, Run, read_runs
from lmloom_analysis.settings import differing
from lmloom_analysis.trials.ledger import LEDGER, OUTDATED

# Budgets are unequal where the largest exceeds the smallest by this share and by this amount.
_UNEQUAL = {"parameters": (0.1, 0), "tokens": (0.05, 0), "seconds": (0.25, 3)}


@attrs.frozen
class Comparison:
    """Each of the `groups` is ranked on its own, best first. `columns` are the keys that differ."""

    groups: list[list[Arm]]
    columns: list[str]
    notes: list[str]
    left_out: list[LeftOut]

    def as_data(self) -> dict[str, Any]:
        rows = [
            {"group": number} | self._row(arm)
            for number, group in enumerate(self.groups, 1)
            for arm in group
        ]
        return {"arms": rows, "notes": self.notes, "left_out": [*map(attrs.asdict, self.left_out)]}

    def _row(self, arm: Arm) -> dict[str, Any]:
        return {
            "name": arm.name,
            "settings": {key: arm.first.settings.get(key) for key in self.columns},
            "folder": arm.place,
            "runs": [str(run.path) for run in arm.runs],
            "seeds": [run.seed for run in arm.runs],
            "parameters": round(arm.spent("parameters")),
            "tokens": round(arm.spent("tokens")),
            "seconds": arm.spent("seconds"),
            "flops": arm.flops,
            "metric": arm.metric,
            "direction": arm.direction,
            "validation": attrs.asdict(arm.validation),
            **({"test": attrs.asdict(arm.test)} if arm.test else {}),
            "difference": arm.difference,
            "paired_difference": arm.paired_difference and attrs.asdict(arm.paired_difference),
            "p_value": arm.p_value,
            "verdict": arm.verdict,
            "benchmarks": {
                task: {name: attrs.asdict(figure) for name, figure in figures.items()}
                for task, figures in arm.benchmarks.items()
            },
        }


def compare(
    runs: Paths,
    *,
    best_over: str | Sequence[str] = (),
    metric: str | None = None,
    test: bool = False,
    device: str = "auto",
    weights: str = "float32",
    parts: Iterable[type[lmloom.Part]] = (),
) -> dict[str, Any]:
    """The `arms` of some runs or sweeps, best first, with `notes` and the runs `left_out`.

    `best_over` names settings to choose for each arm. `test` measures the arms on their test
    splits once all is chosen, and only then are models opened, as by `lmloom.load`.
    """
    loading = {"device": device, "weights": weights, "parts": tuple(parts)}
    return Ranking(comparison(runs, best_over, metric, test, **loading).as_data())


def comparison(
    paths: Paths, best_over: str | Sequence[str], metric: str | None, test: bool, **loading: Any
) -> Comparison:
    runs, left_out = read_runs(paths)
    if not runs:
        return Comparison([], [], ["There is no finished run to compare."], left_out)
    newest = max(run.record["flops_version"] for run in runs)
    runs = [attrs.evolve(run, shows_flops=run.record["flops_version"] == newest) for run in runs]
    tuned = [best_over] if isinstance(best_over, str) else best_over
    arms.refuse_unknown(tuned, runs)
    comparable, groups = list(metrics.comparable_groups(runs, metric)), []
    for figure, members in comparable:
        found, repeats = arms.gather(members, figure)
        groups.append(_ranked(arms.best_over(found, tuned) if tuned else found))
        left_out += repeats
    everyone = [arm for group in groups for arm in group]
    columns = differing([arm.first.settings for arm in everyone])
    columns += [key for key in tuned if key not in columns and key in runs[0].settings]
    arms.name_arms(everyone, columns)
    notes = [note for group in groups for note in _notes(group)]
    if not all(run.shows_flops for run in runs):
        notes.append("The FLOPs of the older runs are left out, as they were counted otherwise.")
    notes += [OUTDATED] if any(map(_is_of_an_outdated_trial, runs)) else []
    notes += [
        f"{run.path} went on with other code from step {change['step']:,}."
        for run in runs
        for change in run.record["code_changes"]
    ]
    if len(groups) > 1:
        reasons = metrics.why_not_ranked(comparable)
        notes += [f"The groups are not ranked against each other: {why}." for why in reasons]
    if test:
        notes += [note for group in groups for note in _measure_on_test(group, loading)]
    return Comparison(groups, columns, list(dict.fromkeys(notes)), left_out)


def _is_of_an_outdated_trial(run: Run) -> bool:
    in_a_trial = (run.path.parent.parent / LEDGER).is_file()
    return in_a_trial and run.record["flops_version"] == 1


def _ranked(group: list[Arm]) -> list[Arm]:
    best, *others = group = sorted(group, key=lambda arm: arm.badness)
    if others and math.isfinite(best.badness):
        best.verdict = "best"
    for arm in others if best.verdict == "best" else ():
        arm.difference = arm.validation.mean - best.validation.mean
        arm.paired_difference = noise.paired(arm.by_seed, best.by_seed, len(group))
        arm.p_value = noise.p_value(best.validation, arm.validation, len(group))
        if not math.isfinite(arm.difference):
            arm.verdict = "infinite"
        elif arm.is_twin_of(best):  # Then there is nothing but noise, whatever a test says.
            arm.verdict = "within the noise"
        elif arm.p_value is None:
            arm.verdict = "too few seeds"
        else:
            arm.verdict = "worse" if arm.p_value < 1 - noise.CONFIDENCE else "within the noise"
    return group


def _notes(group: Sequence[Arm]) -> Iterator[str]:
    best, verdicts = group[0], [arm.verdict for arm in group[1:]]
    if close := [arm.name for arm in group if arm.verdict == "within the noise"]:
        rivals = "; ".join(close) if len(close) <= 3 else f"{len(close)} other arms"
        yield f"The difference from {best.name} is within the noise for {rivals}."
    elif set(verdicts) == {"worse"}:
        yield f"The best is {best.name}, by more than the noise of the seeds."
    elif not verdicts and len(best.runs) > 1:
        yield f"The runs of {best.name} differ in their seeds alone, and so are within the noise."
    if "too few seeds" in verdicts:
        yield "One seed cannot tell a difference from noise. Train each arm with three or more."
    if best.metric == "sparsemax_score":
        yield "The sparsemax score (higher is better) is finite even where a token is ruled out."
    if best.metric == "bits_per_byte" and len({arm.first.record["tokenizer"] for arm in group}) > 1:
        yield "The tokenizers differ, so the figure is bits per byte."
    if any(not math.isfinite(arm.badness) for arm in group):
        yield "A model that rules out a token has an infinite loss. Try --metric sparsemax_score."
    runs = [run for arm in group for run in arm.runs]
    declaring = any(run.record["directions"] for run in runs)
    if declaring and not metrics.declared_direction(runs, best.metric):
        yield (
            f"By its name, {best.metric} is taken to be better when {best.direction}. "
            "The part that defines it can say, with `figure_directions`."
        )
    yield from edges.notes(group)
    if unequal := list(_unequal(group)):
        yield f"The budgets were unequal: {', '.join(unequal)}."
    if any(arm.tried > 1 for arm in group):
        yield "Each arm has its best setting on the validation data, which flatters its figure."


def _unequal(group: Sequence[Arm]) -> Iterator[str]:
    for what, (share, amount) in _UNEQUAL.items():
        least, *_, most = sorted(arm.spent(what) for arm in [*group, group[0]])
        if most - least > max(share * least, amount):
            yield f"{least:,.0f} to {most:,.0f} {what}"
    if len(tried := {arm.tried for arm in group}) > 1:
        yield f"{min(tried)} to {max(tried)} settings tried"


def _measure_on_test(group: Sequence[Arm], loading: dict[str, Any]) -> Iterator[str]:
    if len({run.record["data"].get("test") for arm in group for run in arm.runs}) > 1:
        yield "There are no test figures where the runs' test splits differ."
        return
    for arm in group:
        try:
            figures = [lmloom.load(r.path, **loading).evaluate(split="test") for r in arm.runs]
        except lmloom.LmloomError as error:
            yield f"A test figure is missing: {error}"
        else:
            arm.test = noise.estimate([metrics.value(each, arm.metric) for each in figures])
