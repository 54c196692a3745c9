"""Takes an arm through its runs. One that the ledger has already is not made again."""

import contextlib
import shutil
from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta
from pathlib import Path

import attrs

import lmloom
from lmloom_analysis import folders
from lmloom_analysis.settings import scientific
from lmloom_analysis.trials import tuning
from lmloom_analysis.trials.arms import MEASURING, TUNING, Outcome, Size
from lmloom_analysis.trials.field import FEWEST_STEPS, OTHER_MATCHES, Field, Metric
from lmloom_analysis.trials.ledger import Books, Plan
from lmloom_analysis.trials.matching import MATCHES, matched_steps, within
from lmloom_analysis.trials.tuning import RATE, Search, Values

_NEWS_EVERY = 30  # seconds
_AS_PLANNED = 1.05  # times its FLOPs. Within that, the baseline keeps its steps.
_LOWER_RATES = (1, 1 / 16, 1 / 256, 1 / 4096)  # times an arm's own, until a run gets to its end
_TUNED_FOR = 1.1  # times the steps. Beyond that, an arm is tuned again.
_TIE_BREAKER = 1e-9  # times the loss. An accuracy is the same at every rate that learns nothing.


@attrs.define
class Point:
    """An arm at one size: what tuning found, the `values` that were kept, and each seed's run.

    `planned` has the steps that it was given before its `first` run. `beside` has for each seed the
    seconds of the baseline's run in the same turn, if there was one. `shorter` are runs with fewer
    steps.
    """

    size: Size
    planned: int
    values: Values
    first: Outcome | None = None
    searches: dict[str, Search] = attrs.Factory(dict)
    outcomes: Sequence[Outcome] = ()
    folders: Sequence[Path] = ()
    beside: Sequence[float | None] = ()
    shorter: Sequence[Outcome] = ()
    test: Sequence[float] = ()

    def losses(self, metric: Metric) -> list[float]:
        return [metric.loss(run.figures) for run in self.outcomes]


@attrs.define(eq=False)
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

    @contextlib.contextmanager
    def attempting(self) -> Iterator[None]:
        try:
            yield
        except lmloom.LmloomError as error:
            if not self.error:
                self.error = str(error)
                folders.say(self.progress, f"{self.name} failed: {error}")

    def start(self, rung: int) -> None:
        """Make the first run of tuning, which shows what the arm really spends.

        Each size starts from what the one before it has found. The baseline is brought to the FLOPs
        that were planned, so that the budget holds.
        """
        if (size := self.field.at(rung)[self.index]).steps < FEWEST_STEPS:
            return
        own = {key: value for key in self.field.keys if (value := size.setting(key))}
        point = self.points[rung] = Point(size, size.steps, own | self._found(rung))
        if self.index == 0:
            self._bring_to(
                point, size.flops, "flops", near=_AS_PLANNED, tries=MATCHES["flops"].tries
            )
        point.first = self.first_run(point, point.size.steps)

    def tune(self, rung: int, baseline: "Runner") -> None:
        """With the steps at which it spends what the baseline does."""
        if not (point := self.points.get(rung)):
            return
        theirs, match = baseline.points[rung], self.field.match
        if point.size.experiment == theirs.size.experiment:
            point.size = theirs.size
        elif theirs.first and (target := getattr(theirs.first, match.field)):
            self._bring_to(point, target, match.field, near=match.near, tries=match.tries)
        self._tune(point, known=self._found(rung))

    def _found(self, rung: int) -> dict[str, float]:
        earlier = [point for below, point in self.points.items() if below < rung]
        searches = earlier[-1].searches if earlier else {}
        return {key: search.best for key, search in searches.items() if search.bracketed}

    def _bring_to(self, point: Point, target: float, what: str, *, near: float, tries: int) -> None:
        def shares(steps: int) -> list[float]:
            if not (run := self.first_run(point, steps)) or not getattr(run, what):
                return []
            return [share * getattr(run, what) / target for share in run.course.get(what, (0, 1))]

        self._set_steps(point, matched_steps(shares, point.size.steps, near=near, tries=tries))

    def first_run(self, point: Point, steps: int) -> Outcome | None:
        """At the rate that tuning starts from, or at a lower one if that diverges."""
        size, values = point.size.with_steps(steps), dict(point.values)
        for share in _LOWER_RATES if RATE in values else (1,):
            values |= {RATE: float(f"{point.values[RATE] * share:.3g}")} if RATE in values else {}
            run = self.run(size, values, size.spec["seed"], TUNING, checked=True)
            if run.figures:
                return run
        return None

    def replan(self, point: Point, steps: int) -> None:
        """Give a tuned arm other steps."""
        alike = within(steps / point.size.steps, _TUNED_FOR)
        self._set_steps(point, steps)
        if not alike:
            self._tune(point, known=point.values)

    def _set_steps(self, point: Point, steps: int) -> None:
        if steps != point.size.steps:
            self.say(
                point.size, f"{steps:,} steps in place of {point.size.steps:,}, by what it spent"
            )
            point.size = point.size.with_steps(steps)

    def _tune(self, point: Point, known: Collection[str]) -> None:
        def loss(values: Values) -> float:
            figures = self.run(point.size, values, point.size.spec["seed"], TUNING).figures
            return self.field.metric.loss(figures) + _TIE_BREAKER * (figures.get("loss") or 0)

        point.searches = tuning.tune(
            lambda tries: self.field.pool.map(loss, tries),
            point.values,
            known,
            self.field.shares[self.index],
        )
        point.values = {key: search.best for key, search in point.searches.items()}
        self.say(point.size, ", ".join(f"{key} = {v:g}" for key, v in point.values.items()))

    def measure(self, point: Point, seed: int, turn: str | None = None) -> Outcome:
        """The first seed's model is checked, as a fault may show only once it is trained."""
        first = seed == fresh_seeds(point.size, 1)[0]
        return self.run(point.size, point.values, seed, MEASURING, checked=first, turn=turn)

    def collect(self, point: Point, count: int) -> None:
        """Gather the runs of so many seeds in the point."""
        seeds = fresh_seeds(point.size, count)
        point.outcomes = [self.measure(point, seed) for seed in seeds]
        point.folders = [self._folder(point.size, point.values, seed, MEASURING) for seed in seeds]

    def has_measured(self, point: Point, seed: int) -> bool:
        name = f"{MEASURING}:{_label(point.size, point.values, seed)}"
        return name in self.books.runs(point.size.experiment)

    def test(self, plan: Plan) -> None:
        point, arm = self.points[plan.rungs[-1]], self.field.arms[self.index]

        def loss(seed: int) -> float:
            with self.books.claim(
                folder := self._folder(point.size, point.values, seed, MEASURING)
            ):
                figures = self.field.pool.call(arm.test, point.size, point.values, seed, folder)
            return self.field.metric.loss(figures)

        if all(run.figures for run in point.outcomes):
            point.test = self.field.pool.map(loss, fresh_seeds(point.size, plan.seeds))

    def run(
        self,
        size: Size,
        values: Values,
        seed: int,
        half: int,
        *,
        checked: bool = False,
        turn: str | None = None,
        purpose: str = "",
    ) -> Outcome:
        """A run with a `purpose` of its own is filed apart. Only what was measured is kept."""
        name = f"{purpose or half}:{_label(size, values, seed)}"
        kept = half == MEASURING and not purpose
        with self.books.claim(folder := self._folder(size, values, seed, half, purpose)):
            if not (outcome := self.books.runs(size.experiment).get(name)):
                folders.refuse_if_link(folder, "trial")
                resumed = folders.earlier_run(folder, self.progress)
                outcome, start_up = self.field.pool.timed(
                    self.field.arms[self.index].run,
                    size,
                    values,
                    seed,
                    half,
                    folder,
                    checked=checked,
                )
                turn = None if resumed else turn
                outcome = attrs.evolve(outcome, wall=outcome.wall + start_up, turn=turn)
                self.books.add(size.experiment, name, outcome)
                if not (kept and outcome.figures):
                    shutil.rmtree(folder, ignore_errors=True)
                if self.books.elapsed > self.books.last_news + _NEWS_EVERY:
                    self.say(size, f"seed {seed} is done" if half == MEASURING else "still tuning")
        self._refuse_if_unfit(outcome)
        return outcome

    def _refuse_if_unfit(self, outcome: Outcome) -> None:
        if reason := self.field.objection(outcome.faults):
            raise lmloom.LmloomError(f"once it is trained, {reason}")
        if self.field.match.name == "flops" and outcome.flops is None:
            raise lmloom.LmloomError(
                "later in its run it uses an operation whose FLOPs cannot be counted. Its part can "
                f"state them with `lmloom.declared_flops`. {OTHER_MATCHES}"
            )

    def _folder(self, size: Size, values: Values, seed: int, half: int, purpose: str = "") -> Path:
        parent = ".tuning" if half == TUNING or purpose else scientific(size.flops)
        return (
            self.books.folder / parent / f"{purpose}{size.experiment},{_label(size, values, seed)}"
        )

    def say(self, size: Size, news: str) -> None:
        self.books.last_news = self.books.elapsed
        clock = timedelta(seconds=round(self.books.elapsed))
        place = f"{scientific(size.flops)} FLOPs"
        if self.field.match.name != "flops":
            place = f"size {self.books.plan.rungs.index(size.flops.bit_length() - 1) + 1}"
        folders.say(self.progress, f"{clock}  {self.name} at {place}: {news}")


def fresh_seeds(size: Size, count: int) -> range:
    """Tuning has had the spec's own."""
    return range(size.spec["seed"] + 1, size.spec["seed"] + 1 + count)


def _label(size: Size, values: Values, seed: int) -> str:
    return f"{folders.name_for(values)}steps={size.steps},seed={seed}"
