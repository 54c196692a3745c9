"""Takes an arm through its runs. One that the ledger has already is not made again."""

import math
import shutil
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import attrs

import lmloom
from lmloom_analysis import folders
from lmloom_analysis.settings import scientific
from lmloom_analysis.trials import tuning
from lmloom_analysis.trials.arms import MEASURING, TUNING, Outcome, Size
from lmloom_analysis.trials.field import FEWEST_STEPS, Field, Metric
from lmloom_analysis.trials.ledger import Books, Plan
from lmloom_analysis.trials.tuning import Search, Values

_NEWS_EVERY = 30  # seconds
_TIE_BREAKER = 1e-9  # times the loss. An accuracy is the same at every rate that learns nothing.


@attrs.define
class Point:
    """An arm at one size: what tuning found, the `values` that were kept, and each seed's run."""

    size: Size
    searches: dict[str, Search]
    values: Values
    outcomes: Sequence[Outcome] = ()
    folders: Sequence[Path] = ()
    test: Sequence[float] = ()

    def losses(self, metric: Metric) -> list[float]:
        return [metric.loss(run.figures) for run in self.outcomes]


@attrs.define
class Runner:
    """`points` is by rung. A candidate that fails gets an `error`, and the others go on."""

    field: Field
    index: int
    books: Books
    progress: bool
    points: dict[int, Point] = attrs.Factory(dict)
    error: str | None = None

    @property
    def name(self) -> str:
        return self.field.arms[self.index].name

    def attempt(self, phase: Callable[["Runner", Plan], None], plan: Plan) -> None:
        try:
            if not self.error:
                phase(self, plan)
        except lmloom.LmloomError as error:
            self.error = str(error)
            folders.say(self.progress, f"{self.name} failed: {error}")

    def tune(self, plan: Plan) -> None:
        """Each size starts from what the one before it has found."""
        found: dict[str, float] = {}
        for rung in plan.rungs:
            if (size := self.field.at(rung)[self.index]).steps >= FEWEST_STEPS:
                point = self.points[rung] = self._tuned(size, found)
                found = {key: each.best for key, each in point.searches.items() if each.bracketed}

    def _tuned(self, size: Size, found: Values) -> Point:
        def loss(values: Values) -> float:
            figures = self._run(size, values, size.spec["seed"], TUNING).figures
            return self.field.metric.loss(figures) + _TIE_BREAKER * (figures.get("loss") or 0)

        own = {key: value for key in self.field.keys if (value := size.setting(key))}
        searches = tuning.tune(
            lambda tries: self.field.pool.map(loss, tries),
            {**own, **found},
            found,
            self.field.shares[self.index],
        )
        values = {key: search.best for key, search in searches.items()}
        self._say(size, ", ".join(f"{key} = {value:g}" for key, value in values.items()))
        return Point(size, searches, values)

    def measure(self, plan: Plan) -> None:
        """The largest first, so that small runs fill the gaps at the end."""
        points = [self.points[rung] for rung in reversed(plan.sizes) if rung in self.points]
        self.field.pool.map(lambda point: self._measure(point, plan.seeds), points, at_once=2)

    def _measure(self, point: Point, count: int) -> None:
        size, seeds = point.size, _seeds(point.size, count)

        def runs(values: Values) -> list[Outcome]:
            return self.field.pool.map(lambda seed: self._run(size, values, seed, MEASURING), seeds)

        def losses(values: Values) -> list[float]:
            return [self.field.metric.loss(run.figures) for run in runs(values)]

        point.values = tuning.settle(losses, point.values)
        point.outcomes = runs(point.values)
        point.folders = [self._folder(size, point.values, seed, MEASURING) for seed in seeds]
        metric = self.field.metric
        mean = math.fsum(point.losses(metric)) / count
        self._say(size, f"{metric.name} = {metric.sign * mean:.4f} over {count} seeds")

    def test(self, plan: Plan) -> None:
        point, arm = self.points[plan.rungs[-1]], self.field.arms[self.index]

        def loss(seed: int) -> float:
            with self.books.claim(
                folder := self._folder(point.size, point.values, seed, MEASURING)
            ):
                figures = self.field.pool.call(arm.test, point.size, point.values, seed, folder)
            return self.field.metric.loss(figures)

        if all(run.figures for run in point.outcomes):
            point.test = self.field.pool.map(loss, _seeds(point.size, plan.seeds))

    def _run(self, size: Size, values: Values, seed: int, half: int) -> Outcome:
        name = f"{half}:{_label(values, seed)}"
        with self.books.claim(folder := self._folder(size, values, seed, half)):
            if not (outcome := self.books.runs(size.experiment).get(name)):
                folders.refuse_if_link(folder, "trial")
                folders.earlier_run(folder, self.progress)
                outcome = self._trained(size, values, seed, half, folder)
                self.books.add(size.experiment, name, outcome)
                if half == TUNING or not outcome.figures:  # Only what was measured is kept.
                    shutil.rmtree(folder, ignore_errors=True)
        return outcome

    def _trained(self, size: Size, values: Values, seed: int, half: int, folder: Path) -> Outcome:
        arm = self.field.arms[self.index]
        outcome, start_up = self.field.pool.timed(arm.run, size, values, seed, half, folder)
        if self.books.elapsed > self.books.last_news + _NEWS_EVERY:
            self._say(size, f"seed {seed} is done" if half == MEASURING else "still tuning")
        return attrs.evolve(outcome, wall=outcome.wall + start_up)

    def _folder(self, size: Size, values: Values, seed: int, half: int) -> Path:
        parent = ".tuning" if half == TUNING else scientific(size.flops)
        return self.books.folder / parent / f"{size.experiment},{_label(values, seed)}"

    def _say(self, size: Size, news: str) -> None:
        self.books.last_news = self.books.elapsed
        clock = timedelta(seconds=round(self.books.elapsed))
        folders.say(
            self.progress, f"{clock}  {self.name} at {scientific(size.flops)} FLOPs: {news}"
        )


def _seeds(size: Size, count: int) -> range:
    """Tuning has had the spec's own."""
    return range(size.spec["seed"] + 1, size.spec["seed"] + 1 + count)


def _label(values: Values, seed: int) -> str:
    return f"{folders.name_for(values)}seed={seed}"
