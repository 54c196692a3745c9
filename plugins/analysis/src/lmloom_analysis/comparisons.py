"""Groups runs into arms, ranks those on validation data, and says how far that can be trusted."""

import contextlib
import difflib
import math
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

import lmloom
from lmloom_analysis import metrics, noise, tables
from lmloom_analysis.folders import read_sweep
from lmloom_analysis.noise import Estimate
from lmloom_analysis.runs import LeftOut, Paths, Run, read_runs
from lmloom_analysis.settings import Settings, differing, grouped, is_number, shown
from lmloom_analysis.trials.state import State

# Budgets are unequal where the largest exceeds the smallest by this share and by this amount.
_UNEQUAL = {"parameters": (0.1, 0), "tokens": (0.05, 0), "seconds": (0.25, 3)}


@attrs.define(eq=False)
class Arm:
    """Runs that differ in their seeds alone. `rivals` are the settings that it was chosen over.

    Ranking fills in the fields after `rivals`.
    """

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
        """The folder of the arm's sweep, or else of its first run."""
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
        """The figures of `lmloom benchmark` by task and metric, over the seeds that have them."""
        found: dict[str, dict[str, list[float]]] = {}
        for run in self.runs:
            for task, figures in run.benchmarks.items():
                for name, figure in figures.items():
                    found.setdefault(task, {}).setdefault(name, []).append(figure)
        return {task: {k: noise.estimate(v) for k, v in found[task].items()} for task in found}

    def spent(self, what: str) -> float:
        return statistics.fmean(run.spent[what] for run in self.runs)

    def is_twin_of(self, other: "Arm") -> bool:
        """Whether both are known to be the same. A bare class or a named model may have changed."""
        ours, theirs = self.first, other.first
        unpinned = any(
            {"from", "teacher", "reward"} & {*key.split(".")} or str(setting).startswith("python:")
            for key, setting in ours.settings.items()
        )
        return not unpinned and (ours.settings, ours.code) == (theirs.settings, theirs.code)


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
            "active_parameters": round(arm.spent("active_parameters")),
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


class Ranking(dict[str, Any]):
    """An ordinary dict, which a notebook shows as tables."""

    def _repr_html_(self) -> str:
        notes = list(tables.remarks(self))
        return tables.render("notebook.html", tables=tables.tables(self), notes=notes)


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
        return Comparison([], [], ["There is no finished run with validation figures."], left_out)
    newest = max(run.record["flops_version"] for run in runs)
    runs = [attrs.evolve(run, shows_flops=run.record["flops_version"] == newest) for run in runs]
    tuned = [best_over] if isinstance(best_over, str) else best_over
    _refuse_unknown(tuned, runs)
    comparable, groups = list(metrics.comparable_groups(runs, metric)), []
    for figure, members in comparable:
        found, repeats = _gather(members, figure)
        groups.append(_ranked(_best_over(found, tuned) if tuned else found))
        left_out += repeats
    everyone = [arm for group in groups for arm in group]
    options: Any = attrs.fields(lmloom.Spec).train.default
    neutral = [f"train.{name}" for name in options.neutral]
    unvaried = [key for key in neutral if not any(key in run.cell for run in runs)]
    columns = differing([arm.first.settings for arm in everyone])
    columns = [key for key in columns if not _under(key, unvaried)]
    columns += [key for key in tuned if key not in columns and key in runs[0].settings]
    _name_arms(everyone, columns)
    notes = [note for group in groups for note in _notes(group)]
    if not all(run.shows_flops for run in runs):
        notes.append("The FLOPs of the older runs are left out, as they were counted otherwise.")
    for folder in {run.path.parent.parent for run in runs}:  # That is where a trial would be.
        with contextlib.suppress(lmloom.LmloomError):
            if reason := State.read(folder).closed:
                notes.append(reason)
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


def _gather(runs: Sequence[Run], metric: str) -> tuple[list[Arm], list[LeftOut]]:
    """Group runs into arms, sweep by sweep. A seed counts once, as a copy is no new evidence."""
    arms, repeats, better = [], [], metrics.direction(runs, metric)
    for alike in grouped(runs, lambda run: str((run.sweep, run.cell, run.settings, run.code))):
        by_seed = grouped(sorted(alike, key=lambda run: run.seed), lambda run: run.seed)
        for first, *rest in by_seed:
            repeats += [LeftOut(str(r.path), "repeated", f"it repeats {first.path}") for r in rest]
        kept = [same[0] for same in by_seed]
        figures = noise.estimate([metrics.value(run.figures, metric) for run in kept])
        arms.append(Arm(kept, metric, better, figures))
    return arms, repeats


def _best_over(arms: Sequence[Arm], keys: Collection[str]) -> list[Arm]:
    """Of the arms that differ in `keys` alone, the best on validation data."""
    keys = [key.removesuffix(".type") for key in keys]  # A type brings its options.

    def rest(arm: Arm) -> str:
        # What a sweep varies may bring other settings with it, as a width brings its heads.
        run = arm.first
        varied = all(any(_under(name, [key]) for name in run.cell) for key in keys)
        own = run.cell if varied else run.settings
        return str((run.sweep, {k: v for k, v in own.items() if not _under(k, keys)}))

    ranked = (sorted(alike, key=lambda arm: arm.badness) for alike in grouped(arms, rest))
    return [attrs.evolve(best, rivals=others) for best, *others in ranked]


def _refuse_unknown(keys: Collection[str], runs: Sequence[Run]) -> None:
    known = {key for run in runs for key in run.settings}
    for key in keys:
        if not any(_under(name, [key]) for name in known):
            near = "".join(
                f' Did you mean "{k}"?' for k in difflib.get_close_matches(key, known, 1)
            )
            raise lmloom.LmloomError(f'no run has a setting "{key}".{near}')


def _under(key: str, tables: Collection[str]) -> bool:
    return any(key == table or key.startswith((f"{table}.", f"{table}[")) for table in tables)


def _name_arms(arms: Sequence[Arm], columns: Sequence[str]) -> None:
    """Name arms as briefly as tells them apart: by what a sweep varies, by settings or by place."""
    one_sweep = all(arm.first.sweep and arm.place == arms[0].place for arm in arms)
    cells = [arm.first.cell for arm in arms]
    varied = [key for key in cells[0] if any(cell.get(key) != cells[0][key] for cell in cells)]
    keys = varied if one_sweep else columns
    for arm in arms:
        own = arm.first.cell if one_sweep else arm.first.settings
        arm.name = ", ".join(_brief(key, own[key]) for key in keys if key in own)
    for namesakes in grouped(arms, lambda arm: arm.name):
        if len(namesakes) > 1 or not namesakes[0].name:
            for arm in namesakes:
                arm.name = f"{arm.place}: {arm.name}".removesuffix(": ")


def _brief(key: str, setting: Any) -> str:
    """A name speaks for itself, and a number needs its key."""
    named = isinstance(setting, str | dict | list)
    return shown(setting) if named else f"{key.rpartition('.')[2]} {shown(setting)}"


def _ranked(group: list[Arm]) -> list[Arm]:
    group = sorted(group, key=lambda arm: arm.badness)
    best, *others = group
    if not others or not math.isfinite(best.badness):
        return group
    best.verdict = "best"
    for arm in others:
        arm.difference = arm.validation.mean - best.validation.mean
        arm.paired_difference = noise.paired(arm.by_seed, best.by_seed, len(group))
        arm.p_value = noise.p_value(best.validation, arm.validation, len(group))
        if not math.isfinite(arm.difference):
            arm.verdict = "infinite"
        elif arm.is_twin_of(best):  # Then there is nothing but noise, whatever a test says.
            arm.verdict = "within the noise"
        elif metrics.is_bound(arm.first) and not metrics.is_bound(best.first):
            arm.verdict = "only a bound"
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
    if bounds := [arm.name for arm in group if metrics.is_bound(arm.first)]:
        yield f"The figure is an upper bound for {'; '.join(bounds)}, so the true one may be lower."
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
    yield from _edge_notes(group)
    if unequal := list(_unequal(group)):
        yield f"The budgets were unequal: {', '.join(unequal)}."
    if any(arm.tried > 1 for arm in group):
        yield "Each arm has its best setting on the validation data, which flatters its figure."


def _unequal(group: Sequence[Arm]) -> Iterator[str]:
    for what, (share, amount) in _UNEQUAL.items():
        amounts = [arm.spent(what) for arm in group]
        least, most = min(amounts), max(amounts)
        if most - least > max(share * least, amount):
            yield f"{least:,.0f} to {most:,.0f} {what}"
    tried = {arm.tried for arm in group}
    if len(tried) > 1:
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
            arm.test = noise.estimate([metrics.value(found, arm.metric) for found in figures])


def _edge_notes(group: Sequence[Arm]) -> Iterator[str]:
    """Point out each best value with nothing tried beyond it, as a better one may lie there.

    This is for arms that had their settings chosen, and for the winner of a longer grid.
    """
    failed = {sweep: _failed(sweep) for sweep in {arm.first.sweep for arm in group}}
    for arm in group:
        yield from _edges(arm, arm.rivals, failed[arm.first.sweep], fewest=2)
    yield from _edges(group[0], group[1:], failed[group[0].first.sweep], fewest=3)


def _edges(best: Arm, beaten: Sequence[Arm], failed: list[Settings], fewest: int) -> Iterator[str]:
    own = best.first.cell or best.first.settings
    siblings = (arm.first for arm in beaten if arm.first.sweep == best.first.sweep)
    others: list[Settings] = [run.cell or run.settings for run in siblings]
    if others:
        others += failed
    for key, value in own.items():
        tried = {other[key] for other in others if _differs_in_one_number(own, other, key)}
        if len(tried) + 1 < fewest or not (is_number(value) and value):  # 0 is often a limit.
            continue
        for end, beyond, extreme in (("lowest", "lower", min), ("highest", "higher", max)):
            if extreme(value, *tried) == value:
                yield (
                    f"The best {key} for {best.name} is {shown(value)}, the {end} that was tried. "
                    f"A {beyond} one may be better."
                )


def _failed(sweep: Path | None) -> list[Settings]:
    """The settings of a sweep's failed runs. A rate that diverged closes a grid too."""
    with contextlib.suppress(lmloom.LmloomError):
        entries = read_sweep(sweep) if sweep else []
        return [entry.settings for entry in entries if entry.error]
    return []


def _differs_in_one_number(one: Settings, other: Settings, key: str) -> bool:
    changed = {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}
    return changed == {key} and is_number(other.get(key))
