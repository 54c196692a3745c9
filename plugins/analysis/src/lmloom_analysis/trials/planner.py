"""The most that a trial can do on its budget. When that is short, sizes go before seeds."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

import lmloom
from lmloom_analysis.settings import scientific
from lmloom_analysis.trials.arms import MEASURING, TUNING, Outcome, Setup
from lmloom_analysis.trials.design import FEWEST_STEPS, Design
from lmloom_analysis.trials.measurement import SHORTER, SHORTER_SEEDS
from lmloom_analysis.trials.state import MOST_SIZES, Plan, State
from lmloom_analysis.trials.tuning import RATE

FEWEST_SEEDS, _MOST_SEEDS = 5, 30
MOST_PASSES = 12

_STRIDE = 2  # doublings of the FLOPs from one size to the next
_WIDE_SEARCH, _NARROW_SEARCH = 6.5, 3.7  # the runs that they take on average
_RESERVE = 1.05  # times an expected cost
_NEXT_TIME = 1.2  # times a budget that is advised, as the next timings will differ


@attrs.frozen
class Planner:
    """Chooses the sizes and the seeds, from what the pilots and the earlier runs have cost."""

    design: Design
    state: State
    budget: lmloom.Budget

    @property
    def unit(self) -> str:
        """The field of an `Outcome` that the budget counts."""
        return "wall" if self.budget.seconds else "tokens" if self.budget.tokens else "charge"

    @property
    def limit(self) -> float:
        return self.budget.seconds or self.budget.tokens or self.budget.flops or 0

    @property
    def spent(self) -> float:
        runs = (run for arm in self.state.runs.values() for run in arm.values())
        return self.state.seconds if self.budget.seconds else sum(map(self._amount, runs))

    def plan(self, *, same_budget: bool) -> Plan:
        """Choose a plan. An earlier one stays or grows if it can, so that its runs still count."""
        earlier, before = self.state.plan, self.spent
        before -= self.state.elapsed if self.budget.seconds else 0
        if earlier:
            for size in earlier.sizes:
                self.design.survey(size)
            if not same_budget and self._affords(earlier):
                return self._with_more_seeds(self._largest(lambda: self._extensions(earlier)))
            arms = {setup.experiment for setup in self.design.at(earlier.sizes[-1])}
            resumed = same_budget and arms <= set(self.state.arms)
            if resumed or self._affords(earlier, before):
                return earlier
        smallest = next(self._new_plans())
        if not self._affords(smallest, before):
            raise lmloom.LmloomError(
                f"that budget is too short to tune each arm and measure {FEWEST_SEEDS} seeds, "
                f"in runs of {FEWEST_STEPS} steps. Give it {self.advice(smallest, before)} or more."
            )
        return self._with_more_seeds(self._largest(self._new_plans, before), before)

    def after_tuning(self, plan: Plan) -> Plan:
        """Cut a plan's seeds to what is left of the budget."""
        spread_otherwise = self.budget.seconds and self.design.pool.jobs != self.state.jobs
        left = math.inf if spread_otherwise else self.limit - self.spent
        while plan.seeds > plan.fewest_seeds and self.cost(plan, tuned=True) > left:
            plan = attrs.evolve(plan, seeds=plan.seeds - 1)
        return attrs.evolve(plan, fewest_seeds=plan.seeds)

    def advice(self, plan: Plan, before: float = 0) -> str:
        """A budget that would be enough, as `--budget` takes it."""
        amount = (self.spent - before + _RESERVE * self.cost(plan)) * _NEXT_TIME
        if not self.budget.seconds:
            return f'"{scientific(amount)} {"FLOPs" if self.budget.flops else "tokens"}"'
        if amount < 7200:
            return f"{math.ceil(amount / 60)}min"
        return f"{math.ceil(amount / 3600)}h"

    def describe(self, plan: Plan) -> dict[str, Any]:
        """A plan as data, with the baseline's sizes and the `seconds` that it should still take."""
        design = self.design
        return {
            "budget": self.state.budget,
            "match": design.match.name,
            "arms": len(design.arms),
            "sizes": [_described(design.at(size)[0]) for size in plan.measured],
            "seeds": plan.seeds,
            "tuned": design.keys,
            "jobs": design.pool.jobs,
            "threads": design.pool.threads,
            "seconds": attrs.evolve(self, budget=lmloom.Budget(seconds=1)).cost(plan),
        }

    # The plans to choose from

    def _new_plans(self) -> Iterator[Plan]:
        smallest = self.design.smallest
        for top in itertools.count(smallest):
            sizes = sorted({max(top - _STRIDE * down, smallest) for down in range(MOST_SIZES)})
            yield Plan(sizes=tuple(sizes), seeds=FEWEST_SEEDS, fewest_seeds=FEWEST_SEEDS)

    def _extensions(self, plan: Plan) -> Iterator[Plan]:
        """Yield ever larger plans. An unclear verdict gets its seeds before a size is added."""
        yield plan
        seeds = max(plan.seeds, self.state.wanted_seeds)
        while True:
            plan = attrs.evolve(plan, sizes=(*plan.sizes, plan.sizes[-1] + _STRIDE), seeds=seeds)
            yield plan

    def _largest(self, plans: Callable[[], Iterator[Plan]], before: float = 0) -> Plan:
        """The largest plan that fits. Sizes are surveyed until it rests on no estimated cost."""

        def feasible(plan: Plan) -> bool:
            top = plan.sizes[-1]
            passes = self._estimate(top, lambda size: self.design.at(size)[0].passes)
            fresh = passes <= MOST_PASSES or top <= self.design.smallest + 1
            return fresh and self._affords(plan, before)

        while True:
            options = plans()
            first = next(options)
            *_, best = first, *itertools.takewhile(feasible, options)
            unknown = set(best.sizes) - self.design.setups.keys()
            if not unknown:
                return best
            self.design.survey(max(unknown))

    def _with_more_seeds(self, plan: Plan, before: float = 0) -> Plan:
        most = max(_MOST_SEEDS, self.state.wanted_seeds)
        while plan.seeds < most:
            more = attrs.evolve(plan, seeds=plan.seeds + 1)
            if not self._affords(more, before):
                break
            plan = more
        return plan

    # What they cost

    def _affords(self, plan: Plan, before: float = 0) -> bool:
        """Whether the budget covers a plan. What was spent `before` is not held against it."""
        return self.spent - before + _RESERVE * self.cost(plan) <= self.limit

    def cost(self, plan: Plan, *, tuned: bool = False) -> float:
        """The cost of the runs that a plan still needs."""
        work = [list(self._work(plan, arm)) for arm in range(len(self.design.arms))]
        tuning = [0 if tuned else sum(price * runs for price, runs, _ in own) for own in work]
        measuring = [price for own in work for price, _, seeds in own for _ in range(seeds)]
        if not self.budget.seconds:
            return sum(tuning) + sum(measuring)
        # A search tries about two values at a time. And workers stand idle when each phase ends.
        jobs, slowest = self.design.pool.jobs, max(measuring, default=0)
        idle = slowest * (1 - 1 / jobs)
        return max(sum(tuning) / jobs, max(tuning) / 2) + sum(measuring) / jobs + idle

    def _work(self, plan: Plan, arm: int) -> Iterator[tuple[float, float, int]]:
        """At each size, the price of a run, and how many are still to tune and to measure."""
        keys = [*filter(self.design.at(self.design.smallest)[arm].setting, self.design.keys)]
        again = _NARROW_SEARCH if RATE in keys and len(keys) > 1 else 0
        for size in plan.sizes:
            setup = self.design.setups[size][arm] if size in self.design.setups else None
            if setup and setup.steps < FEWEST_STEPS:
                continue
            halves = [name[0] for name in self._runs(setup)] if setup else []
            tuned, measured = (halves.count(str(half)) for half in (TUNING, MEASURING))
            first = size == plan.sizes[0]
            expected = _WIDE_SEARCH * len(keys) + again if first else _NARROW_SEARCH * len(keys)
            tuning = 0 if measured else max(expected - tuned, 0)
            seeds = max(plan.seeds - measured, 0) if size in plan.measured else 0
            yield self.price(size, arm), tuning, seeds
            if arm == 0 and plan.measured == (size,) and not measured:
                yield self.price(size, arm) * SHORTER, 0, SHORTER_SEEDS

    def _runs(self, setup: Setup) -> dict[str, Outcome]:
        """The runs of an arm that have the steps of its latest run."""
        runs = self.state.runs_of(setup.experiment)
        own = {name: run for name, run in runs.items() if name[0] in f"{TUNING}{MEASURING}"}
        latest = [*own.values()][-1].steps if own else None
        return {name: run for name, run in own.items() if run.steps == latest}

    def price(self, size: int, arm: int) -> float:
        def known(size: int) -> float:
            setup = self.design.at(size)[arm]
            runs = [run for run in self._runs(setup).values() if run.figures]
            runs = runs or [self.design.pilots[setup.experiment].scaled(setup.steps)]
            return statistics.fmean(map(self._amount, runs))

        return self._estimate(size, known)

    def _estimate(self, size: int, known: Callable[[int], float]) -> float:
        """Interpolate by a power law between surveyed sizes, and double with each beyond them."""
        sizes = sorted(self.design.setups)
        inside = np.interp(size, sizes, [math.log2(known(other)) for other in sizes])
        return float(2 ** (inside + max(size - max(sizes), 0)))

    def _amount(self, outcome: Outcome) -> float:
        return float(getattr(outcome, self.unit))


def _described(setup: Setup) -> dict[str, int | None]:
    return {
        "flops": None if setup.uncounted else setup.flops,
        "parameters": setup.parameters,
        "tokens": setup.tokens,
        "steps": setup.steps,
    }
