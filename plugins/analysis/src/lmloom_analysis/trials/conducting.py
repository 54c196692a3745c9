"""A trial from its start to its result."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import attrs

import lmloom
from lmloom_analysis import folders
from lmloom_analysis.notebook import Verdicts
from lmloom_analysis.settings import SpecSource
from lmloom_analysis.spreading import spread
from lmloom_analysis.trials import page, summaries
from lmloom_analysis.trials.arms import Arm, Candidate, digest, named
from lmloom_analysis.trials.field import FEWEST_STEPS, Field, fewest_steps
from lmloom_analysis.trials.findings import findings
from lmloom_analysis.trials.ledger import OUTDATED, Books, Ledger
from lmloom_analysis.trials.matching import MATCHES
from lmloom_analysis.trials.measuring import Measurement
from lmloom_analysis.trials.planning import Planner
from lmloom_analysis.trials.running import Runner
from lmloom_analysis.workers import device_of

MOST_CANDIDATES = 100


def trial(
    spec: SpecSource,
    out: str | os.PathLike[str],
    *,
    candidates: Sequence[Candidate] | Mapping[str, Candidate],
    budget: str,
    match: str = "flops",
    tune: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    metric: str | None = None,
    test: bool = False,
    jobs: int | None = None,
    threads: int | None = None,
    executor: str | Executor = "local",
    progress: bool = True,
) -> dict[str, Any]:
    """Find out whether each candidate is better than `spec`, and write `report.html` in `out`.

    A candidate is a dict of overrides, "key=value" or a file, and may be given under a name.
    `match` is what the arms get equally: "flops", "tokens" or "time".
    `tune` names settings to tune beside the learning rate. The `budget` is for the whole trial.
    `jobs`, `threads` and `executor` are as in `sweep`, but by default all of this machine is used.
    """
    started, out = time.monotonic(), Path(out).expanduser()
    variants, limit = named(candidates), _parsed(budget)
    if len(variants) > MOST_CANDIDATES:
        raise lmloom.LmloomError(f"a trial takes up to {MOST_CANDIDATES} candidates")
    if match not in MATCHES:
        raise lmloom.LmloomError(f'--match takes flops, tokens or time, and not "{match}"')
    folders.refuse_if_foreign(out, "trial")
    with folders.locked(out, "trial"):
        ledger = Ledger.read(out)
        if ledger.outdated:
            raise lmloom.LmloomError(f"{out} is left as it was. {OUTDATED}")
        if ledger.plan and threads not in (None, ledger.threads):
            raise lmloom.LmloomError(
                f"this trial was planned with --threads {ledger.threads}, which decides how its "
                "runs round. Leave the option out, or choose another folder."
            )
        device = device_of(spec, overrides)
        with spread(out, jobs, threads or ledger.threads, executor, device) as pool:
            baseline = Arm("baseline", spec, overrides or {}, {})
            keys = [tune] if isinstance(tune, str) else tune
            field = Field(baseline, variants, pool, ledger.pilots, keys, metric, MATCHES[match])
            data = field.checked[0]["spec"]["data"]
            if test and not any(each.get("test") for each in (data, *data.get("sources", ()))):
                raise lmloom.LmloomError("--test needs a test split, and data.test is 0")
            books = Books(out, _admitted(field, ledger, progress), started)
            planner = Planner(field, books, limit)
            _plan(planner, budget, progress)
            runners = _run(planner, test, progress)
            result = books.ledger.result = findings(runners, planner)
            books.save()
    return Verdicts(result, report=str(page.write(result, out / "report.html")))


def _parsed(budget: str) -> lmloom.Budget:
    try:
        return lmloom.Budget.parse(str(budget))
    except ValueError as error:
        raise lmloom.LmloomError(str(error)) from None


def _admitted(field: Field, ledger: Ledger, progress: bool) -> Ledger:
    """The ledger to go on with, which has no plan if the earlier one no longer serves."""
    if ledger.baseline != (baseline := digest(field.checked[0]["experiment"], field.match.name)):
        news = "The baseline or --match has changed, so this starts again."
        folders.say(progress and bool(ledger.plan), news)
        ledger = Ledger(baseline=baseline, threads=field.pool.threads, pilots=ledger.pilots)
    field.admit(ledger.stretches)
    if ledger.plan and fewest_steps(field.at(ledger.plan.rungs[-1])) < FEWEST_STEPS:
        folders.say(progress, "A candidate would get too few steps, so this is planned again.")
        ledger = attrs.evolve(ledger, plan=None, stretches={})
        field.admit({})
    return ledger


def _plan(planner: Planner, budget: str, progress: bool) -> None:
    ledger = planner.books.ledger
    same_budget = bool(ledger.budget) and _parsed(ledger.budget) == planner.budget
    plan = planner.plan(same_budget=same_budget)
    if not same_budget or plan != ledger.plan:
        ledger.plan, ledger.budget, ledger.jobs = plan, budget, planner.field.pool.jobs
    ledger.arms = [size.experiment for size in planner.field.at(plan.rungs[-1])]
    ledger.stretches = {rung: planner.field.at(rung)[0].stretch for rung in plan.rungs}
    planner.books.save()
    for line in summaries.plan(planner.describe(plan)):
        folders.say(progress, line)


def _run(planner: Planner, test: bool, progress: bool) -> list[Runner]:
    field, books, plan = planner.field, planner.books, planner.books.plan
    runners = [Runner(field, index, books, progress) for index in range(len(field.arms))]

    def everyone(phase: Callable[..., None], *arguments: object) -> None:
        def attempt(runner: Runner) -> None:
            with runner.attempting():
                phase(runner, *arguments)

        field.pool.map(attempt, [runner for runner in runners if not runner.error])
        stop_if_the_baseline_failed()

    def stop_if_the_baseline_failed() -> None:
        if runners[0].error:
            raise lmloom.LmloomError(f"the baseline failed: {runners[0].error}")

    for rung in plan.rungs:
        everyone(Runner.start, rung)
        everyone(Runner.tune, rung, runners[0])
    if (kept := planner.after_tuning(plan)).seeds < plan.seeds:
        folders.say(progress, f"Tuning took more than was planned. That leaves {kept.seeds} seeds.")
    plan = books.ledger.plan = kept
    books.save()
    Measurement(runners, plan).run()
    stop_if_the_baseline_failed()
    if test:
        everyone(Runner.test, plan)
    return runners
