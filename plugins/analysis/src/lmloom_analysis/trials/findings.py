"""A trial's result as plain data. The terminal, the page and JSON all show this."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from lmloom_analysis.trials import objections, wording
from lmloom_analysis.trials.arms import digest
from lmloom_analysis.trials.field import Field, Metric
from lmloom_analysis.trials.measuring import curves, slope_of, unequal_share
from lmloom_analysis.trials.planning import Planner
from lmloom_analysis.trials.running import Point, Runner
from lmloom_analysis.trials.tuning import RATE
from lmloom_analysis.trials.verdicts import Contest, Interval, error_rate

Data = dict[str, Any]


def findings(runners: Sequence[Runner], planner: Planner) -> Data:
    """It is entered in the ledger as one more look at the candidates that have new runs."""
    baseline, *others = runners
    ledger, plan, metric = planner.books.ledger, planner.books.plan, planner.field.metric
    keys = [_comparison(baseline, each, planner) for each in others]
    seen = {key for look in ledger.looks for key in look}
    if new := [key for key in dict.fromkeys(keys) if key not in seen]:
        ledger.looks.append(new)
    errors = {
        key: error_rate(number, len(look))
        for number, look in enumerate(ledger.looks, 1)
        for key in look
    }
    candidates = [
        _candidate(baseline, runner, planner, errors[key])
        for runner, key in zip(others, keys, strict=True)
    ]
    top = baseline.points[plan.rungs[-1]].size
    result = {
        "metric": metric.name,
        "direction": metric.direction,
        "match": planner.field.match.name,
        "corpus": wording.corpus(top.spec["data"]),
        "plan": planner.describe(plan),
        "seconds": planner.books.seconds,
        "looks": len(ledger.looks),
        "spec": top.spec,
        "candidates": candidates,
    }
    for each in candidates:
        each["sentence"] = wording.sentence(each, result)
    return result | {"notes": [*objections.notes(result)], "method": wording.method(result)}


def _comparison(baseline: Runner, candidate: Runner, planner: Planner) -> str:
    plan, field = planner.books.plan, planner.field
    arms = [field.at(plan.rungs[-1])[each.index].experiment for each in (baseline, candidate)]
    return digest(*arms, plan.seeds, field.metric.name)


def _candidate(baseline: Runner, runner: Runner, planner: Planner, error: float) -> Data:
    plan, field, metric = planner.books.plan, planner.field, planner.field.metric
    rungs = [rung for rung in plan.sizes if rung in runner.points and not runner.error]
    pairs = [(baseline.points[rung], runner.points[rung]) for rung in rungs]
    row: Data = {
        "name": runner.name,
        "verdict": "unclear",
        "multiplier": attrs.asdict(Interval()),
        "time_multiplier": attrs.asdict(Interval()),
        "time_ratio": attrs.asdict(Interval()),
        "slope": None,
        "free_models": _free_models(field, runner.index),
        "same_callbacks": field.arms[runner.index].callbacks is None,
        "same_tokenizer": field.tokenizers[runner.index] == field.tokenizers[0],
        "confidence": 1 - error,
        "sizes": [_size(*pair, metric, error) for pair in pairs],
        "trend": False,
        "test": _test(*pairs[-1], metric, error) if pairs else None,
        "obstacle": runner.error or _obstacle(pairs, field),
        "failed": bool(runner.error),
        "settle": None,
    }
    if row["obstacle"]:
        return row
    own = [baseline.points[rung] for rung in plan.sizes if rung in baseline.points]
    ours, theirs = zip(*pairs, strict=True)
    slope, timed = slope_of(own, metric, field.match), field.match.is_timed
    contest = Contest(*curves(ours, theirs, metric, field.match), error, slope, timed)
    if timed and contest.time_ratio.mean is None:
        return row | {"obstacle": "too few of its runs took turns with the baseline's to be timed"}
    if contest.verdict == "unclear":
        look = len(planner.books.ledger.looks) + 1
        if seeds := contest.seeds_to_settle(error_rate(look, len(planner.field.arms) - 1)):
            budget = planner.advice(attrs.evolve(plan, seeds=seeds))
            row["settle"] = {"seeds": seeds, "budget": budget}
    if not field.counts_every_step:
        row["time_multiplier"] = attrs.asdict(contest.time_multiplier)
        row["time_ratio"] = attrs.asdict(contest.time_ratio)
    return row | {
        "verdict": contest.verdict,
        "multiplier": attrs.asdict(contest.multiplier),
        "slope": slope,
        "trend": contest.has_trend,
    }


def _free_models(field: Field, index: int) -> Data:
    """Under its key, each model that one arm starts from or consults, and the other does not."""
    sizes, models = field.at(field.lowest), field.models

    def only_of(arm: int, other: int) -> dict[str, str]:
        own = (key for key, weights in models[arm].items() if weights not in models[other].values())
        return {key: str(sizes[arm].setting(key)) for key in own}

    return {"baseline": only_of(0, index), "candidate": only_of(index, 0)}


def _obstacle(pairs: Sequence[tuple[Point, Point]], field: Field) -> str | None:
    """What no number of seeds would mend."""
    metric, match = field.metric, field.match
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
            if (search := point.searches.get(RATE)) and not search.bracketed:
                tried = f"{min(search.tried):g} to {max(search.tried):g}"
                return f"{whose} best learning rate {place} was not bracketed by those from {tried}"
    return None


def _size(baseline: Point, candidate: Point, metric: Metric, error: float) -> Data:
    losses = (each.losses(metric) for each in (baseline, candidate))
    return {
        "flops": baseline.size.flops,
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
    return [metric.sign * each if math.isfinite(each) else None for each in losses]


def _point(point: Point, metric: Metric) -> Data:
    def mean(what: str) -> float:
        return statistics.fmean(getattr(run, what) for run in point.outcomes)

    size = point.size
    return {
        "lr": point.values.get(RATE),
        "parameters": size.parameters,
        "values": _figures(point.losses(metric), metric),
        "steps": size.steps,
        "planned_steps": point.planned,
        "tokens": round(mean("tokens")),
        "flops": mean("flops") if all(run.flops for run in point.outcomes) else None,
        "declared_share": size.declared,
        "seconds": mean("seconds"),
        "passes": size.passes,
        "optimizer": size.spec["optimizer"],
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
