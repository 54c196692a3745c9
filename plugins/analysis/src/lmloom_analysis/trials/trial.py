"""A trial from its start to its result."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import lmloom
from lmloom_analysis import folders
from lmloom_analysis.executors import device_of, open_pool
from lmloom_analysis.settings import SpecSource
from lmloom_analysis.trials import display
from lmloom_analysis.trials.arms import Arm, Candidate, digest, named
from lmloom_analysis.trials.design import FEWEST_STEPS, Design, fewest_steps
from lmloom_analysis.trials.matching import MATCHES
from lmloom_analysis.trials.measurement import Measurement
from lmloom_analysis.trials.planner import Planner
from lmloom_analysis.trials.result import analyse
from lmloom_analysis.trials.runner import Runner
from lmloom_analysis.trials.state import Plan, State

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
    out = Path(out).expanduser()
    variants, limit = named(candidates), _parsed(budget)
    if len(variants) > MOST_CANDIDATES:
        raise lmloom.LmloomError(f"a trial takes up to {MOST_CANDIDATES} candidates")
    if match not in MATCHES:
        raise lmloom.LmloomError(f'--match takes flops, tokens or time, and not "{match}"')
    folders.refuse_if_foreign(out, "trial")
    with folders.locked(out, "trial"):
        state = State.read(out)
        if state.closed:
            raise lmloom.LmloomError(f"{out} is left as it was. {state.closed}")
        if state.plan and threads not in (None, state.threads):
            raise lmloom.LmloomError(
                f"this trial was planned with --threads {state.threads}, which decides how its "
                "runs round. Leave the option out, or choose another folder."
            )
        device = device_of(spec, overrides)
        with open_pool(out, jobs, threads or state.threads, executor, device) as pool:
            baseline = Arm("baseline", spec, overrides or {}, {})
            keys = [tune] if isinstance(tune, str) else tune
            design = Design(baseline, variants, pool, state.pilots, keys, metric, MATCHES[match])
            data = design.checked[0]["spec"]["data"]
            if test and not any(source.get("test") for source in (data, *data.get("sources", ()))):
                raise lmloom.LmloomError("--test needs a test split, and data.test is 0")
            state = _admit(design, state, progress)
            planner = Planner(design, state, limit)
            runners = [Runner(design, index, state, progress) for index in range(len(design.arms))]
            plan = _plan(planner, budget, progress)
            plan = _run(runners, planner, plan, test, progress)
            result = state.result = analyse(runners, planner, plan)
            state.save()
    return display.Verdicts(result, report=str(display.write_report(result, out / "report.html")))


def _parsed(budget: str) -> lmloom.Budget:
    try:
        return lmloom.Budget.parse(str(budget))
    except ValueError as error:
        raise lmloom.LmloomError(str(error)) from None


def _admit(design: Design, state: State, progress: bool) -> State:
    """Try the arms, and return the state to go on with. A plan that no longer serves is dropped."""
    baseline = digest(design.checked[0]["experiment"], design.match.name)
    if state.baseline != baseline:
        if state.plan:
            folders.say(progress, "The baseline or --match has changed, so this starts again.")
        state = state.restarted(baseline, design.pool.threads)
    design.admit(state.stretches)
    if state.plan and fewest_steps(design.at(state.plan.sizes[-1])) < FEWEST_STEPS:
        folders.say(progress, "A candidate would get too few steps, so this is planned again.")
        state.plan, state.stretches = None, {}
        design.admit({})
    return state


def _plan(planner: Planner, budget: str, progress: bool) -> Plan:
    """Choose a plan, store it and show it."""
    design, state = planner.design, planner.state
    same_budget = bool(state.budget) and _parsed(state.budget) == planner.budget
    plan = planner.plan(same_budget=same_budget)
    if not same_budget or plan != state.plan:
        state.plan, state.budget, state.jobs = plan, budget, design.pool.jobs
    state.arms = [setup.experiment for setup in design.at(plan.sizes[-1])]
    state.stretches = {size: design.at(size)[0].stretch for size in plan.sizes}
    state.save()
    for line in display.plan(planner.describe(plan)):
        folders.say(progress, line)
    return plan


def _run(runners: list[Runner], planner: Planner, plan: Plan, test: bool, progress: bool) -> Plan:
    """Tune and measure every arm. Return the plan with the seeds that the budget allowed."""

    def everyone(phase: Callable[..., None], *arguments: object) -> None:
        def attempt(runner: Runner) -> None:
            with runner.attempting():
                phase(runner, *arguments)

        planner.design.pool.map(attempt, [runner for runner in runners if not runner.error])
        stop_if_the_baseline_failed()

    def stop_if_the_baseline_failed() -> None:
        if runners[0].error:
            raise lmloom.LmloomError(f"the baseline failed: {runners[0].error}")

    for size in plan.sizes:
        everyone(Runner.start, size)
        everyone(Runner.tune, size, runners[0])
    kept = planner.after_tuning(plan)
    if kept.seeds < plan.seeds:
        folders.say(progress, f"Tuning took more than was planned. That leaves {kept.seeds} seeds.")
    plan = planner.state.plan = kept
    planner.state.save()
    Measurement(runners, plan).run()
    stop_if_the_baseline_failed()
    if test:
        everyone(Runner.test, plan)
    return plan
