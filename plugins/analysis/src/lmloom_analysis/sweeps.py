"""Trains every combination of some values."""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import attrs

import lmloom
from lmloom_analysis import folders
from lmloom_analysis.executors import Pool, device_of, open_pool
from lmloom_analysis.folders import Damaged, Entry, read_sweep, say, write_sweep
from lmloom_analysis.runs import changing_callbacks
from lmloom_analysis.settings import Settings, SpecSource, flatten, label, shown

MAX_RUNS = 1000

_NEUTRAL = {f"train.{key}" for key in ("device", "compile", "recompute", "parallel", "keep")}
_REPLANNED = ("train.budget", "preset", "data")  # Each value of these has a plan of its own.


@attrs.frozen
class Job:
    """One run of a sweep, with what `lmloom.train` needs for it."""

    entry: Entry
    overrides: Mapping[str, Any]
    variant: Mapping[str, Any]
    checked: Mapping[str, Any]  # what `lmloom.check` has found


def sweep(
    spec: SpecSource,
    out: str | os.PathLike[str],
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 1,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    max_runs: int = MAX_RUNS,
    jobs: int | None = None,
    threads: int | None = None,
    executor: str | Executor | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Train each combination of the values in `vary`, with `seeds` seeds from the spec's own up.

    Each run's `state` comes back as "trained", "kept" or "failed", the last with an `error`.
    If `out` has runs that were trained otherwise, it stops unless it may `overwrite` them.
    The runs happen in this process, or else `jobs` at a time with `threads` each, in processes of
    their own or on an `executor`: "slurm", or any of `concurrent.futures`.
    """
    out, vary = Path(out).expanduser(), vary or {}
    _refuse_if_unfit(out, vary, seeds, max_runs)
    with open_pool(out, jobs, threads, executor, device_of(spec, overrides)) as pool:
        cells = pool.call(_checked_cells, _Grid(spec, overrides or {}, out), vary)
        # One seed of every arm comes before the next, so that a sweep cut short can be compared.
        planned = (_with_seed(cell, offset) for offset in range(seeds) for cell in cells)
        distinct = list({job.entry.folder: job for job in planned}.values())
        with folders.locked(out, "sweep"):
            with contextlib.suppress(Damaged):  # A newer format is refused, and any other replaced.
                read_sweep(out)
            if not overwrite:
                _refuse_to_replace(distinct, out)
            return _run_all(spec, distinct, out, pool, progress)


def _run_all(
    spec: SpecSource, jobs: list[Job], out: Path, pool: Pool, progress: bool
) -> list[dict[str, Any]]:
    entries, writing = [job.entry for job in jobs], threading.Lock()

    def run(index: int) -> dict[str, Any]:
        entry, place = entries[index], f"[{index + 1}/{len(jobs)}]"
        folder = out / entry.folder
        say(progress, f"{place} {label(entry.settings | {'seed': entry.seed})}")
        try:
            state = _run(spec, jobs[index], folder, pool, progress)
        except Exception as error:  # A new part may fail in any way, and the others go on.
            kind = "" if isinstance(error, lmloom.LmloomError) else f"{type(error).__name__}: "
            state, entry.error = "failed", f"{kind}{error}"
            news = f"Failed: {entry.error}"
            say(progress, f"{place} {news}" if pool.jobs > 1 else news)
            with writing:
                write_sweep(out, entries)
        return attrs.asdict(entry) | {"folder": str(folder), "state": state}

    write_sweep(out, entries)
    return pool.map(run, range(len(jobs)), at_once=pool.jobs)


def _refuse_if_unfit(out: Path, vary: Mapping[str, Sequence[Any]], seeds: int, most: int) -> None:
    for key, values in vary.items():
        if isinstance(values, str) or not values:
            raise lmloom.LmloomError(f"{key} needs a list of values to vary over")
    if seeds < 1:
        raise lmloom.LmloomError(f"a sweep needs at least 1 seed, got {seeds}")
    runs = seeds * math.prod(map(len, vary.values()))
    if runs > most:
        raise lmloom.LmloomError(f"that is {runs:,} runs. If you mean it, add --max-runs {runs}.")
    folders.refuse_if_foreign(out, "sweep")


def _refuse_to_replace(jobs: Sequence[Job], out: Path) -> None:
    reasons = []
    for job in jobs:
        folder = out / job.entry.folder
        with contextlib.suppress(lmloom.LmloomError):  # There is none, or it will be moved aside.
            run = lmloom.read_run(folder)
            if any(folder.glob("*.safetensors")) and not _is_same(run, job):
                reasons.append(f"in {job.entry.folder}, {_difference(run, job)}")
    if reasons:
        raise lmloom.LmloomError(
            f"this sweep would replace {len(reasons):,} of the runs in {out}: {reasons[0]}. Run it "
            "as before, choose another folder, or replace them with --overwrite."
        )


def _is_same(run: dict[str, Any], job: Job) -> bool:
    """Whether a stored run is this job's, also in callbacks that changed it without saying so."""
    callbacks, code = job.checked["spec"].get("callback", ()), job.checked["code"]
    for changing in changing_callbacks(run):
        name = f'callback "{changing["type"].rpartition(":")[2]}"'
        is_given = any(changing.items() <= table.items() for table in callbacks)
        if not is_given or run["code"].get(name) != code.get(name):
            return False
    return bool(run["experiment"] == job.entry.experiment)


def _difference(run: dict[str, Any], job: Job) -> str:
    before, now = dict(flatten(run["spec"])), dict(flatten(job.checked["spec"]))
    for key, value in now.items():
        if before.get(key) != value and ".".join(key.split(".")[:2]) not in _NEUTRAL:
            return f"{key} was {shown(before.get(key))} and is now {shown(value)}"
    for name, code in job.checked["code"].items():
        if run["code"].get(name) != code:
            return f"the code of {name} has changed"
    return "the data, a setting, a plugin or a model that the spec names has changed"


@attrs.define
class _Grid:
    """Turns each cell of a sweep into a job.

    A budget is planned once, so that every arm and every seed gets the same steps. Timing never
    repeats, so a sweep that is run again takes its steps from sweep.json.
    """

    spec: SpecSource
    shared: Settings
    folder: Path
    _plans: dict[str, tuple[Settings, dict[str, Any]]] = attrs.Factory(dict)

    def job(self, cell: Settings) -> Job:
        own = {key: value for key, value in cell.items() if key.startswith(_REPLANNED)}
        if repr(own) not in self._plans:
            job = self._checked(cell, self.shared, cell, None)
            if "plan" not in job.checked:
                return job
            lengths = ("train.steps", "train.epochs")  # A budget that varies wins over them.
            shared = {k: v for k, v in self.shared.items() if not (v and k in lengths)}
            self._plans[repr(own)] = self._planned(shared | own)
        overrides, plan = self._plans[repr(own)]
        # The budget is among the overrides. On top of them it would set the planned steps aside.
        variant = {key: value for key, value in cell.items() if key != "train.budget"}
        return self._checked(cell, overrides, variant, plan)

    def _checked(
        self, cell: Settings, overrides: Settings, variant: Settings, plan: dict[str, Any] | None
    ) -> Job:
        found = lmloom.check(self.spec, overrides=overrides, variant=variant)
        settings = _settings(cell)
        entry = Entry(
            folder=folders.name_for(settings),
            settings=settings,
            seed=found["spec"]["seed"],
            experiment=found["experiment"],
            plan=plan,
        )
        return Job(entry, overrides, variant, found)

    def _planned(self, overrides: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
        baseline = lmloom.check(self.spec, overrides=overrides | {"train.steps": 1})["experiment"]
        earlier = []
        with contextlib.suppress(lmloom.LmloomError):
            plans = (entry.plan or {} for entry in read_sweep(self.folder))
            earlier = [plan for plan in plans if plan.get("baseline") == baseline]
        plan = earlier[0] if earlier else lmloom.check(self.spec, overrides=overrides)["plan"]
        steps = plan["steps"]
        return overrides | {"train.steps": steps}, {"baseline": baseline, "steps": steps}


def _checked_cells(grid: _Grid, vary: Mapping[str, Sequence[Any]]) -> list[Job]:
    jobs = []
    problems: dict[str, str] = {}  # Each is told once, with the first cell that has it.
    for values in itertools.product(*vary.values()):
        cell = dict(zip(vary, values, strict=True))
        try:
            jobs.append(grid.job(cell))
        except lmloom.LmloomError as error:
            where = label(_settings(cell))
            for problem in getattr(error, "problems", [str(error)]):
                problems.setdefault(problem, f"with {where}: {problem}" if where else problem)
    if problems:
        raise lmloom.SpecError("the sweep", list(problems.values()))
    return jobs


def _settings(cell: Settings) -> dict[str, Any]:
    return {key: lmloom.as_table(value) for key, value in cell.items() if key != "seed"}


def _with_seed(cell: Job, offset: int) -> Job:
    seed = cell.entry.seed + offset
    entry = attrs.evolve(cell.entry, folder=f"{cell.entry.folder}seed={seed}", seed=seed)
    return attrs.evolve(cell, entry=entry, variant={**cell.variant, "seed": seed})


def _run(spec: SpecSource, job: Job, folder: Path, pool: Pool, progress: bool) -> str:
    run = folders.earlier_run(folder, progress)
    same = bool(run and _is_same(run, job))
    if run and same and run["finished"]:
        return "kept"
    if run and not same:
        say(progress, f"It is trained again, as {_difference(run, job)}.")
    folders.refuse_if_link(folder, "sweep")
    pool.call(_train, spec, job, folder, resume=same, progress=progress and not pool.workers)
    return "trained"


def _train(spec: SpecSource, job: Job, folder: Path, *, resume: bool, progress: bool) -> None:
    options: dict[str, Any] = {"resume": resume, "overwrite": not resume, "progress": progress}
    lmloom.train(spec, folder, overrides=job.overrides, variant=job.variant, **options)
