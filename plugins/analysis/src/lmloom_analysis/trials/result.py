"""A trial's result as plain data. The terminal, the page and JSON all show this."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from lmloom_analysis.settings import digest
from lmloom_analysis.trials import wording
from lmloom_analysis.trials.design import Design, Metric
from lmloom_analysis.trials.measurement import contest_of, floors, obstacle
from lmloom_analysis.trials.outlook import outlook_of
from lmloom_analysis.trials.planner import Planner
from lmloom_analysis.trials.profile import Profile
from lmloom_analysis.trials.runner import Point, Runner
from lmloom_analysis.trials.state import Plan
from lmloom_analysis.trials.tuning import RATE, Search
from lmloom_analysis.trials.verdicts import Interval, error_rate

Data = dict[str, Any]


def error_rates(candidates: Sequence[Runner], analyses: list[list[str]], plan: Plan) -> list[float]:
    """That of each candidate. Those with new runs are added as one more of the `analyses`."""
    keys = [_comparison(runner, plan) for runner in candidates]
    seen = {key for analysis in analyses for key in analysis}
    if new := [key for key in dict.fromkeys(keys) if key not in seen]:
        analyses.append(new)
    errors = {
        key: error_rate(number, len(analysis))
        for number, analysis in enumerate(analyses, 1)
        for key in analysis
    }
    return [errors[key] for key in keys]


def analyse(
    runners: Sequence[Runner],
    planner: Planner,
    plan: Plan,
    profile: Profile,
    errors: Sequence[float],
) -> Data:
    """Judge the candidates, each at its own rate of error."""
    (baseline, *others), metric = runners, planner.design.metric
    candidates = [
        _candidate(baseline, runner, planner, plan, error)
        for runner, error in zip(others, errors, strict=True)
    ]
    point = baseline.points[plan.sizes[-1]]
    top, whole = point.setup, next((run for run in point.outcomes if run.figures), None)
    result: Data = {
        "metric": metric.name,
        "direction": metric.direction,
        "match": planner.design.match.name,
        "corpus": wording.corpus(top.spec["data"]),
        "validation": whole.held_out | {"blocks": len(whole.blocks)} if whole else {},
        "without": planner.design.without,
        "plan": planner.describe(plan),
        "seconds": planner.state.seconds,
        "looks": len(planner.state.analyses),
        "spec": top.spec,
        "candidates": candidates,
    }
    for runner, candidate in zip(others, candidates, strict=True):
        candidate["sentence"] = wording.sentence(candidate, result)
        candidate["profile"] = profile.entries.get(runner.index, {})
        candidate["outlook"], candidate["reasons"] = outlook_of(candidate, result)
    notes = [*wording.caveats(result), *profile.notes]
    left_out = (name for name in profile.probes if name not in plan.probes)
    if unaffordable := [name for name in left_out if planner.applies(name, 0)]:
        notes.append(f"The budget left no room for {wording.listed(unaffordable)} in the profile.")
    if result["plan"]["cached"] and not all(folder.is_dir() for folder in point.folders):
        notes.append(
            "The baseline's figures are from the cache, and the trial that made them no longer has "
            "its runs. So `compare` cannot show them."
        )
    return result | {"notes": notes, "method": wording.method(result)}


def _comparison(candidate: Runner, plan: Plan) -> str:
    """A key that changes whenever the comparison with the baseline would rest on other runs."""
    design = candidate.design
    setups = design.at(plan.sizes[-1])
    arms = setups[0].experiment, setups[candidate.index].experiment
    return digest(*arms, plan.seeds, design.metric.name)


def _candidate(
    baseline: Runner, runner: Runner, planner: Planner, plan: Plan, error: float
) -> Data:
    design, metric = planner.design, planner.design.metric
    sizes = [size for size in plan.measured if size in runner.points and not runner.error]
    pairs = [(baseline.points[size], runner.points[size]) for size in sizes]
    row: Data = {
        "name": runner.arm.name,
        "verdict": "unclear",
        "multiplier": attrs.asdict(Interval()),
        "time_multiplier": attrs.asdict(Interval()),
        "time_ratio": attrs.asdict(Interval()),
        "slope": None,
        "gain": None,
        "free_models": _free_models(design, runner.index),
        "same_callbacks": runner.arm.callbacks == baseline.arm.callbacks,
        "same_tokenizer": design.tokenizers[runner.index] == design.tokenizers[0],
        "upper_bound": {"baseline": design.bounds[0], "candidate": design.bounds[runner.index]},
        "confidence": 1 - error,
        "sizes": [_size(*pair, metric, error) for pair in pairs],
        "trend": False,
        "test": _test(*pairs[-1], metric, error) if pairs else None,
        "obstacle": runner.error or obstacle(pairs, design),
        "failed": bool(runner.error),
        "stopped": runner.has_lost,
        "settle": None,
    }
    if row["obstacle"]:
        return row
    own = [baseline.points[size] for size in plan.measured if size <= sizes[-1]]
    contest = contest_of(pairs, own, design, error)
    if contest.timed and contest.time_ratio.mean is None:
        return row | {"obstacle": "too few of its runs took turns with the baseline's to be timed"}
    if not _shows(contest.verdict, **row["upper_bound"]):
        return row | {"slope": contest.slope, "gain": contest.gain}
    if contest.verdict == "unclear":
        next_error = error_rate(len(planner.state.analyses) + 1, len(design.arms) - 1)
        if seeds := contest.seeds_to_settle(next_error):
            budget = planner.advice(attrs.evolve(plan, seeds=seeds))
            row["settle"] = {"seeds": seeds, "budget": budget}
    if not design.counts_every_step:
        row["time_multiplier"] = attrs.asdict(contest.time_multiplier)
        row["time_ratio"] = attrs.asdict(contest.time_ratio)
    return row | {
        "verdict": contest.verdict,
        "multiplier": attrs.asdict(contest.multiplier),
        "slope": contest.slope,
        "gain": contest.gain,
        "trend": contest.has_trend,
    }


def _shows(verdict: str, *, baseline: bool, candidate: bool) -> bool:
    """An arm whose figure is an upper bound may be any amount better, so it can only win."""
    if candidate:
        return verdict == "better" or (verdict == "unclear" and not baseline)
    return not baseline or verdict in ("worse", "unclear")


def _free_models(design: Design, index: int) -> Data:
    """Under its key, each model that one arm starts from or consults, and the other does not."""
    setups, models = design.at(design.smallest), design.models

    def only_of(arm: int, other: int) -> dict[str, str]:
        own = (key for key, weights in models[arm].items() if weights not in models[other].values())
        return {key: str(setups[arm].setting(key)) for key in own}

    return {"baseline": only_of(0, index), "candidate": only_of(index, 0)}


def _size(baseline: Point, candidate: Point, metric: Metric, error: float) -> Data:
    losses = (point.losses(metric) for point in (baseline, candidate))
    floor = floors(baseline, candidate, metric, error)
    return {
        "flops": baseline.setup.flops,
        "baseline": _point(baseline, metric),
        "candidate": _point(candidate, metric),
        "difference": _difference(
            *losses, metric=metric, error=error, floor=math.hypot(*floor.values())
        ),
        "floor": floor,
    }


def _test(baseline: Point, candidate: Point, metric: Metric, error: float) -> Data | None:
    if not (baseline.test and candidate.test):
        return None
    return {
        "baseline": _figures(baseline.test, metric),
        "candidate": _figures(candidate.test, metric),
        "difference": _difference(baseline.test, candidate.test, metric=metric, error=error),
    }


def _difference(*arms: Sequence[float], metric: Metric, error: float, floor: float = 0) -> Data:
    differences = [metric.sign * (theirs - ours) for ours, theirs in zip(*arms, strict=True)]
    return attrs.asdict(Interval.of(np.array(differences), error, floor))


def _figures(losses: Sequence[float], metric: Metric) -> list[float | None]:
    return [metric.sign * loss if math.isfinite(loss) else None for loss in losses]


def _point(point: Point, metric: Metric) -> Data:
    def mean(what: str) -> float:
        return statistics.fmean(getattr(run, what) for run in point.outcomes)

    setup = point.setup
    carried = point.carried.values if point.carried else {}
    unsearched = {key: Search(value, True, {}) for key, value in carried.items()}
    return {
        "lr": point.values.get(RATE),
        "parameters": setup.parameters,
        "active_parameters": setup.active_parameters,
        "carried": point.carried is not None,
        "values": _figures(point.losses(metric), metric),
        "steps": setup.steps,
        "planned_steps": point.planned,
        "tokens": round(mean("tokens")),
        "flops": mean("flops") if all(run.flops for run in point.outcomes) else None,
        "declared_share": setup.declared,
        "seconds": mean("seconds"),
        "passes": setup.passes,
        "optimizer": setup.spec["optimizer"],
        "tuned": {
            key: {
                "value": point.values[key],
                "best": carried.get(key, search.best),
                "bracketed": search.bracketed,
                "tried": [*search.tried],
                "values": _figures([*search.tried.values()], metric),
            }
            for key, search in (unsearched | point.searches).items()
        },
        "runs": [str(folder) for folder in point.folders],
        "shorter_steps": point.shorter[0].steps if point.shorter else None,
    }
