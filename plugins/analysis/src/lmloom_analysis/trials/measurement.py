"""Measures the tuned arms on fresh seeds, and sees to it that they really got the same.

The arms take turns, a seed at a time, so that a busy machine slows them all alike.
"""

import math
import statistics
import uuid
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from lmloom_analysis.noise import CONFIDENCE
from lmloom_analysis.trials import tuning, wording
from lmloom_analysis.trials.arms import MEASURING, Outcome
from lmloom_analysis.trials.design import Design, Metric
from lmloom_analysis.trials.matching import MATCHES, TOLERANCE, Match
from lmloom_analysis.trials.runner import Point, Runner, fresh_seeds
from lmloom_analysis.trials.state import MOST_SIZES, Plan
from lmloom_analysis.trials.tuning import RATE, Values
from lmloom_analysis.trials.verdicts import (
    Contest,
    Curve,
    Interval,
    error_rate,
    text_noise,
    time_ratio,
)

SHORTER, SHORTER_SEEDS = 2 / 3, 3  # the share of the steps, and the seeds, of the shorter runs

_REPLANS = 2


@attrs.frozen
class Measurement:
    """The second phase of a trial, after tuning. The baseline is the first of the `runners`."""

    runners: Sequence[Runner]
    plan: Plan

    @property
    def design(self) -> Design:
        return self.runners[0].design

    def run(self, sizes: Sequence[int]) -> None:
        """Fill in the points of some sizes."""
        baseline, *candidates = self.runners
        sizes = [size for size in reversed(sizes) if size in baseline.points]
        self._take_turns(self.runners, sizes)
        for size in sizes:
            with baseline.attempting():
                self._settle(baseline, size)
        if baseline.error:
            return
        pairs = [(runner, size) for runner in candidates for size in sizes if size in runner.points]
        self.design.pool.map(lambda pair: self._match(*pair), pairs, at_once=self.design.pool.jobs)

    def stop_losers(self) -> None:
        """Spare the largest size to each candidate that the two sizes below it show to be lost."""
        (baseline, *candidates), design = self.runners, self.design
        sizes = self.plan.measured[-3:-1]
        for runner in candidates:
            if runner.error or len(sizes) < 2 or not set(sizes) <= runner.points.keys():
                continue
            pairs = [(baseline.points[size], runner.points[size]) for size in sizes]
            if obstacle(pairs, design) or design.bounds[runner.index]:
                continue
            error = error_rate(1, len(candidates))
            own = contest_of(pairs, [ours for ours, _ in pairs], design, error)
            if own.has_lost and own.verdict == "worse":
                runner.has_lost = True
                runner.say(pairs[-1][1].setup, "it is too far behind to run at the largest size")

    def _take_turns(self, runners: Sequence[Runner], sizes: Sequence[int]) -> None:
        """Run every seed at those sizes, with enough turns at once to keep the workers busy."""
        jobs = self.design.pool.jobs
        turns = [
            (number, size)
            for number in range(self.plan.seeds)
            for size in sizes
            if number < self.plan.seeds_at(size)
        ]
        at_once = 1 if jobs == 1 else 1 + math.ceil(jobs / len(runners))
        self.design.pool.map(lambda turn: self._turn(runners, *turn), turns, at_once=at_once)

    def _turn(self, runners: Sequence[Runner], number: int, size: int) -> None:
        """Each arm's run of one seed at one size. Another arm goes first each time."""
        baseline, turn = self.runners[0], uuid.uuid4().hex[:8]
        seed = fresh_seeds(baseline.points[size].setup, self.plan.seeds)[number]
        able = [runner for runner in runners if size in runner.points and not runner.error]
        due = [runner for runner in able if not runner.has_measured(runner.points[size], seed)]
        if not due or baseline.error:
            return
        # To match by time, the baseline's run of another day is timed again.
        again = self.design.match.is_timed and baseline not in due
        due = [baseline, *due] if again else due

        def run(runner: Runner) -> None:
            point = runner.points[size]
            with runner.attempting():
                if again and runner is baseline:
                    purpose = f"timing-{turn}-"
                    runner.run(
                        point.setup, point.values, seed, MEASURING, turn=turn, purpose=purpose
                    )
                else:
                    runner.measure(point, seed, turn)

        first = number % len(due)
        self.design.pool.map(run, due[first:] + due[:first], at_once=self.design.pool.jobs)

    def _settle(self, runner: Runner, size: int) -> None:
        """Gather an arm's runs, at a lower rate if one of them has diverged."""
        point, metric = runner.points[size], self.design.metric

        def losses(values: Values) -> list[float]:
            point.values = values
            self._take_turns([runner], [size])
            if runner.error:
                return []
            runner.collect(point, self.plan.seeds_at(size))
            return point.losses(metric)

        found = losses(tuning.settle(losses, point.values))
        if not runner.error:
            mean = metric.sign * statistics.fmean(found)
            runner.say(point.setup, f"{metric.name} = {mean:.4f} over {len(found)} seeds")

    def _match(self, runner: Runner, size: int) -> None:
        """Plan a candidate again while its runs spend more or less than the baseline's."""
        baseline, point = self.runners[0].points[size], runner.points[size]
        tried: dict[int, float] = {}
        with runner.attempting():
            while not runner.error:
                self._settle(runner, size)
                runs = runner.state.runs_of(baseline.setup.experiment).values()
                seconds = {run.turn: run.seconds for run in runs if run.turn and run.figures}
                point.beside = [seconds.get(run.turn or "") for run in point.outcomes]
                share = unequal_share(baseline, point, self.design.match)
                if not share or len(tried) == _REPLANS:
                    return
                tried[point.setup.steps] = share
                steps = self.design.match.next_steps(tried)
                if steps in tried:
                    return
                runner.replan(point, steps)

    def shorten(self) -> None:
        """Run the baseline with fewer steps, if its sizes do not show what compute is worth."""
        baseline = self.runners[0]
        points = [baseline.points[size] for size in self.plan.measured if size in baseline.points]
        top, metric = points[-1], self.design.metric
        if not all(map(math.isfinite, top.losses(metric))):
            return
        if slope_of(points, metric, self.design.match) > 0:
            return
        setup = top.setup.with_steps(SHORTER * top.setup.steps)
        top.shorter = self.design.pool.map(
            lambda seed: baseline.run(setup, top.values, seed, MEASURING, purpose="shorter-"),
            fresh_seeds(setup, SHORTER_SEEDS),
        )


def contest_of(
    pairs: Sequence[tuple[Point, Point]], baseline: Sequence[Point], design: Design, error: float
) -> Contest:
    """Set a candidate against the baseline, all of whose own points say what compute is worth."""
    metric, match = design.metric, design.match
    ours, theirs = zip(*pairs[-MOST_SIZES:], strict=True)
    slope = slope_of(baseline, metric, match)
    floor = floors(*pairs[-1], metric, error)
    return Contest(
        *curves(ours, theirs, metric, match),
        error,
        slope,
        match.is_timed,
        floor["text"],
        floor["rates"],
    )


def floors(baseline: Point, candidate: Point, metric: Metric, error: float) -> dict[str, float]:
    """The halves of a difference's interval that are owed to the text and to carried rates."""
    if candidate.folders == baseline.folders:
        return {"text": 0.0, "rates": 0.0}
    ours, theirs = (point.block_losses(metric) for point in (baseline, candidate))
    text = 0.0
    if len({len(blocks) for blocks in (*ours, *theirs)}) == 1 and np.isfinite(ours).all():
        text = text_noise(np.subtract(theirs, ours), error)
    doubts = [point.carried.doubt for point in (baseline, candidate) if point.carried]
    return {"text": text, "rates": math.hypot(*doubts)}


def obstacle(pairs: Sequence[tuple[Point, Point]], design: Design) -> str | None:
    """Why a candidate cannot be judged with any number of seeds, if that is so."""
    metric, match = design.metric, design.match
    for pair in pairs:
        runs = pair[0].outcomes
        spent = {"flops": None, "tokens": _mean(runs, MATCHES["tokens"])}
        if match.name == "flops":
            spent["flops"] = _mean(runs, match)
        place = wording.place(spent, match.name)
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


def unequal_share(baseline: Point, candidate: Point, match: Match) -> float | None:
    """What the candidate spent over what the baseline did, if that is known to be too far off."""
    if not candidate.outcomes or not all(
        run.figures for run in (*baseline.outcomes, *candidate.outcomes)
    ):
        return None
    if match.is_timed:
        ratio = time_ratio(
            _seconds(baseline.outcomes), _comparable(baseline, candidate), 1 - CONFIDENCE
        )
    else:
        share = _mean(candidate.outcomes, match) / _mean(baseline.outcomes, match)
        ratio = Interval(share, share, share)
    unequal = ratio.low and ratio.high and (ratio.low > TOLERANCE or ratio.high < 1 / TOLERANCE)
    return ratio.mean if unequal else None


def slope_of(baseline: Sequence[Point], metric: Metric, match: Match) -> float:
    """The loss that a unit of log compute is worth to the baseline, by its own runs."""
    baseline, top = baseline[-MOST_SIZES:], baseline[-1]
    if not top.shorter:
        whole = [point for point in baseline if all(map(math.isfinite, point.losses(metric)))]
        return curves(whole, whole, metric, match)[0].slope
    pairs = [
        pair
        for pair in zip(top.shorter, top.outcomes, strict=False)
        if math.isfinite(metric.loss(pair[0].figures))
    ]
    if not pairs:
        return 0.0
    shorter, longer = zip(*pairs, strict=True)
    gain = statistics.fmean(metric.loss(a.figures) - metric.loss(b.figures) for a, b in pairs)
    more = _mean(longer, match) / _mean(shorter, match)
    if match.is_timed:  # These runs took no turns, so their steps are the better clock.
        more = longer[0].steps / shorter[0].steps
    return max(gain / math.log(more), 0.0) if more > 1 else 0.0


def curves(
    baseline: Sequence[Point], candidate: Sequence[Point], metric: Metric, match: Match
) -> tuple[Curve, Curve]:
    """Both arms against what the trial matches."""
    ours = np.array([_seconds(point.outcomes) for point in baseline])
    theirs = np.array([*map(_comparable, baseline, candidate)])
    spent = [np.array([_mean(p.outcomes, match) for p in arm]) for arm in (baseline, candidate)]
    if match.is_timed and np.isfinite(theirs).any(1).all():
        spent[1] = spent[0] * np.exp(np.nanmean(np.log(theirs / ours), 1))
    return (
        Curve(spent[0], [point.losses(metric) for point in baseline], ours),
        Curve(spent[1], [point.losses(metric) for point in candidate], theirs),
    )


def _mean(runs: Sequence[Outcome], match: Match) -> float:
    return statistics.fmean(getattr(run, match.field) for run in runs)


def _seconds(runs: Sequence[Outcome]) -> NDArray[np.float64]:
    return np.array([run.seconds for run in runs])


def _comparable(baseline: Point, candidate: Point) -> NDArray[np.float64]:
    """The candidate's seconds had the machine been as it was for the baseline's, or else NaN."""
    if candidate.folders == baseline.folders:
        return _seconds(baseline.outcomes)
    beside = np.array([seconds or math.nan for seconds in candidate.beside])
    return np.asarray(_seconds(baseline.outcomes) * _seconds(candidate.outcomes) / beside)
