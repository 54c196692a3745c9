"""A trial's result as plain data. The terminal, the page and JSON all show this."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from lmloom_analysis.trials import wording
from lmloom_analysis.trials.arms import digest
from lmloom_analysis.trials.design import Design, Metric
from lmloom_analysis.trials.measurement import curves, slope_of, unequal_share
from lmloom_analysis.trials.planner import Planner
from lmloom_analysis.trials.runner import Point, Runner
from lmloom_analysis.trials.state import Plan
from lmloom_analysis.trials.tuning import RATE
from lmloom_analysis.trials.verdicts import Contest, Interval, error_rate

Data = dict[str, Any]


def analyse(runners: Sequence[Runner], planner: Planner, plan: Plan) -> Data:
    """Judge the candidates. For those with new runs, this counts as one more interim analysis."""
    baseline, *others = runners
    analyses, metric = planner.state.analyses, planner.design.metric
    keys = [_comparison(runner, plan) for runner in others]
    seen = {key for analysis in analyses for key in analysis}
    if new := [key for key in dict.fromkeys(keys) if key not in seen]:
        analyses.append(new)
    errors = {
        key: error_rate(number, len(analysis))
        for number, analysis in enumerate(analyses, 1)
        for key in analysis
    }
    candidates = [
        _candidate(baseline, runner, planner, plan, errors[key])
        for runner, key in zip(others, keys, strict=True)
    ]
    top = baseline.points[plan.sizes[-1]].setup
    result = {
        "metric": metric.name,
        "direction": metric.direction,
        "match": planner.design.match.name,
        "corpus": wording.corpus(top.spec["data"]),
        "plan": planner.describe(plan),
        "seconds": planner.state.seconds,
        "looks": len(analyses),
        "spec": top.spec,
        "candidates": candidates,
    }
    for candidate in candidates:
        candidate["sentence"] = wording.sentence(candidate, result)
    return result | {"notes": [*wording.caveats(result)], "method": wording.method(result)}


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
        "free_models": _free_models(design, runner.index),
        "same_callbacks": runner.arm.callbacks is None,
        "same_tokenizer": design.tokenizers[runner.index] == design.tokenizers[0],
        "confidence": 1 - error,
        "sizes": [_size(*pair, metric, error) for pair in pairs],
        "trend": False,
        "test": _test(*pairs[-1], metric, error) if pairs else None,
        "obstacle": runner.error or _obstacle(pairs, design),
        "failed": bool(runner.error),
        "settle": None,
    }
    if row["obstacle"]:
        return row
    own = [baseline.points[size] for size in plan.measured if size in baseline.points]
    ours, theirs = zip(*pairs, strict=True)
    slope, timed = slope_of(own, metric, design.match), design.match.is_timed
    contest = Contest(*curves(ours, theirs, metric, design.match), error, slope, timed)
    if timed and contest.time_ratio.mean is None:
        return row | {"obstacle": "too few of its runs took turns with the baseline's to be timed"}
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
        "slope": slope,
        "trend": contest.has_trend,
    }


def _free_models(design: Design, index: int) -> Data:
    """Under its key, each model that one arm starts from or consults, and the other does not."""
    setups, models = design.at(design.smallest), design.models

    def only_of(arm: int, other: int) -> dict[str, str]:
        own = (key for key, weights in models[arm].items() if weights not in models[other].values())
        return {key: str(setups[arm].setting(key)) for key in own}

    return {"baseline": only_of(0, index), "candidate": only_of(index, 0)}


def _obstacle(pairs: Sequence[tuple[Point, Point]], design: Design) -> str | None:
    """Why a candidate cannot be judged with any number of seeds, if that is so."""
    metric, match = design.metric, design.match
    for pair in pairs:
        place = wording.place(_point(pair[0], metric), match.name)
        if share := unequal_share(*pair, match):
            return (
                f"its runs {place} came to {share:.2f} times the baseline's {match.noun}, and "
                "planning them again did not mend that"
            )
        for whose, point in zip(("the baseline's", "its"), pair, strict=True):
            if not all(map(math.isfinite, point.losses(metric))):
                return f"{whose} runs {place} diverged or ruled out a token, even at lower rates"
            search = point.searches.get(RATE)
            if search and not search.bracketed:
                tried = f"{min(search.tried):g} to {max(search.tried):g}"
                return f"{whose} best learning rate {place} was not bracketed by those from {tried}"
    return None


def _size(baseline: Point, candidate: Point, metric: Metric, error: float) -> Data:
    losses = (point.losses(metric) for point in (baseline, candidate))
    return {
        "flops": baseline.setup.flops,
        "baseline": _point(baseline, metric),
        "candidate": _point(candidate, metric),
        "difference": _difference(*losses, metric=metric, error=error),
    }


def _test(baseline: Point, candidate: Point, metric: Metric, error: float) -> Data | None:
    if not (baseline.test and candidate.test):
        return None
    return {
        "baseline": _figures(baseline.test, metric),
        "candidate": _figures(candidate.test, metric),
        "difference": _difference(baseline.test, candidate.test, metric=metric, error=error),
    }


def _difference(*arms: Sequence[float], metric: Metric, error: float) -> Data:
    differences = [metric.sign * (theirs - ours) for ours, theirs in zip(*arms, strict=True)]
    return attrs.asdict(Interval.of(np.array(differences), error))


def _figures(losses: Sequence[float], metric: Metric) -> list[float | None]:
    return [metric.sign * loss if math.isfinite(loss) else None for loss in losses]


def _point(point: Point, metric: Metric) -> Data:
    def mean(what: str) -> float:
        return statistics.fmean(getattr(run, what) for run in point.outcomes)

    setup = point.setup
    return {
        "lr": point.values.get(RATE),
        "parameters": setup.parameters,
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
                "best": search.best,
                "bracketed": search.bracketed,
                "tried": [*search.tried],
                "values": _figures([*search.tried.values()], metric),
            }
            for key, search in point.searches.items()
        },
        "runs": [str(folder) for folder in point.folders],
        "shorter_steps": point.shorter[0].steps if point.shorter else None,
    }
