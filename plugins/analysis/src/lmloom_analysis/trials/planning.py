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
from lmloom_analysis.trials.arms import MEASURING, TUNING, Outcome, Size
from lmloom_analysis.trials.field import FEWEST_STEPS, Field
from lmloom_analysis.trials.ledger import MOST_SIZES, Books, Plan
from lmloom_analysis.trials.measuring import SHORTER, SHORTER_SEEDS
from lmloom_analysis.trials.tuning import RATE

FEWEST_SEEDS, _MOST_SEEDS = 5, 30
MOST_PASSES = 12

_STRIDE = 2  # rungs from one size to the next
_WIDE_SEARCH, _NARROW_SEARCH = 6.5, 3.7  # the runs that they take on average
_RESERVE = 1.05  # times an expected cost
_NEXT_TIME = 1.2  # times a budget that is advised, as the next timings will differ


@attrs.frozen
class Planner:
    field: Field
    books: Books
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
        runs = (run for each in self.books.ledger.runs.values() for run in each.values())
        return self.books.seconds if self.budget.seconds else sum(map(self._amount, runs))

    def plan(self, *, same_budget: bool) -> Plan:
        """An earlier plan stays or grows if it can, so that its runs still count."""
        earlier, before = self.books.ledger.plan, self.spent
        before -= self.books.elapsed if self.budget.seconds else 0
        if earlier:
            for rung in earlier.rungs:
                self.field.survey(rung)
            if not same_budget and self._affords(earlier):
                return self._with_more_seeds(self._largest(lambda: self._extensions(earlier)))
            arms = {size.experiment for size in self.field.at(earlier.rungs[-1])}
            resumed = same_budget and arms <= set(self.books.ledger.arms)
            if resumed or self._affords(earlier, before):
                return earlier
        if not self._affords(smallest := next(self._new_plans()), before):
            raise lmloom.LmloomError(
                f"that budget is too short to tune each arm and measure {FEWEST_SEEDS} seeds, "
                f"in runs of {FEWEST_STEPS} steps. Give it {self.advice(smallest, before)} or more."
            )
        return self._with_more_seeds(self._largest(self._new_plans, before), before)

    def after_tuning(self, plan: Plan) -> Plan:
        """With as many of its seeds as what is left of the budget allows."""
        spread_otherwise = self.budget.seconds and self.field.pool.jobs != self.books.ledger.jobs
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
        """With the baseline's sizes, and the `seconds` that it should still take."""
        field = self.field
        return {
            "budget": self.books.ledger.budget,
            "match": field.match.name,
            "arms": len(field.arms),
            "sizes": [_described(field.at(rung)[0]) for rung in plan.sizes],
            "seeds": plan.seeds,
            "tuned": field.keys,
            "jobs": field.pool.jobs,
            "threads": field.pool.threads,
            "seconds": attrs.evolve(self, budget=lmloom.Budget(seconds=1)).cost(plan),
        }

    # The plans to choose from

    def _new_plans(self) -> Iterator[Plan]:
        lowest = self.field.lowest
        for top in itertools.count(lowest):
            rungs = sorted({max(top - _STRIDE * down, lowest) for down in range(MOST_SIZES)})
            yield Plan(rungs=tuple(rungs), seeds=FEWEST_SEEDS, fewest_seeds=FEWEST_SEEDS)

    def _extensions(self, plan: Plan) -> Iterator[Plan]:
        """A verdict that was unclear gets its seeds before the trial gets another size."""
        yield plan
        seeds = max(plan.seeds, self.books.ledger.wanted_seeds)
        while True:
            rungs = (*plan.rungs, plan.rungs[-1] + _STRIDE)
            yield (plan := attrs.evolve(plan, rungs=rungs, seeds=seeds))

    def _largest(self, plans: Callable[[], Iterator[Plan]], before: float = 0) -> Plan:
        """Costs are estimated from the rungs that are known, until the best plan has no others."""

        def feasible(plan: Plan) -> bool:
            top = plan.rungs[-1]
            passes = self._estimate(top, lambda rung: self.field.at(rung)[0].passes)
            fresh = passes <= MOST_PASSES or top <= self.field.lowest + 1
            return fresh and self._affords(plan, before)

        while True:
            first = next(options := plans())
            *_, best = first, *itertools.takewhile(feasible, options)
            if not (unknown := set(best.rungs) - self.field.sizes.keys()):
                return best
            self.field.survey(max(unknown))

    def _with_more_seeds(self, plan: Plan, before: float = 0) -> Plan:
        most = max(_MOST_SEEDS, self.books.ledger.wanted_seeds)
        while plan.seeds < most:
            if not self._affords(more := attrs.evolve(plan, seeds=plan.seeds + 1), before):
                break
            plan = more
        return plan

    # What they cost

    def _affords(self, plan: Plan, before: float = 0) -> bool:
        """What was spent `before` this command is not held against it."""
        return self.spent - before + _RESERVE * self.cost(plan) <= self.limit

    def cost(self, plan: Plan, *, tuned: bool = False) -> float:
        """Of the runs that it still needs."""
        work = [list(self._work(plan, arm)) for arm in range(len(self.field.arms))]
        tuning = [0 if tuned else sum(price * runs for price, runs, _ in own) for own in work]
        measuring = [price for own in work for price, _, seeds in own for _ in range(seeds)]
        if not self.budget.seconds:
            return sum(tuning) + sum(measuring)
        # A search tries about two values at a time. And workers stand idle when each phase ends.
        jobs, slowest = self.field.pool.jobs, max(measuring, default=0)
        idle = slowest * (1 - 1 / jobs)
        return max(sum(tuning) / jobs, max(tuning) / 2) + sum(measuring) / jobs + idle

    def _work(self, plan: Plan, arm: int) -> Iterator[tuple[float, float, int]]:
        """At each rung, the price of a run, and how many are still to tune and to measure."""
        keys = [*filter(self.field.at(self.field.lowest)[arm].setting, self.field.keys)]
        again = _NARROW_SEARCH * (RATE in keys and len(keys) > 1)
        for rung in plan.rungs:
            size = self.field.sizes[rung][arm] if rung in self.field.sizes else None
            if size and size.steps < FEWEST_STEPS:
                continue
            halves = [name[0] for name in self._runs(size)] if size else []
            tuned, measured = (halves.count(str(half)) for half in (TUNING, MEASURING))
            first = rung == plan.rungs[0]
            expected = _WIDE_SEARCH * len(keys) + again if first else _NARROW_SEARCH * len(keys)
            tuning = 0 if measured else max(expected - tuned, 0)
            seeds = max(plan.seeds - measured, 0) * (rung in plan.sizes)
            yield self.price(rung, arm), tuning, seeds
            if arm == 0 and plan.sizes == (rung,) and not measured:
                yield self.price(rung, arm) * SHORTER, 0, SHORTER_SEEDS

    def _runs(self, size: Size) -> dict[str, Outcome]:
        """Those with the steps that it has come to, which are those of its latest run."""
        runs = self.books.runs(size.experiment)
        own = {name: run for name, run in runs.items() if name[0] in f"{TUNING}{MEASURING}"}
        latest = [*own.values()][-1].steps if own else None
        return {name: run for name, run in own.items() if run.steps == latest}

    def price(self, rung: int, arm: int) -> float:
        def known(rung: int) -> float:
            size = self.field.at(rung)[arm]
            runs = [run for run in self._runs(size).values() if run.figures]
            runs = runs or [self.field.pilots[size.experiment].scaled(size.steps)]
            return statistics.fmean(map(self._amount, runs))

        return self._estimate(rung, known)

    def _estimate(self, rung: int, known: Callable[[int], float]) -> float:
        """Between known rungs it follows a power law, and beyond them it doubles with each."""
        rungs = sorted(self.field.sizes)
        inside = np.interp(rung, rungs, [math.log2(known(each)) for each in rungs])
        return float(2 ** (inside + max(rung - max(rungs), 0)))

    def _amount(self, outcome: Outcome) -> float:
        return float(getattr(outcome, self.unit))


def _described(size: Size) -> dict[str, int | None]:
    return {
        "flops": None if size.uncounted else size.flops,
        "parameters": size.parameters,
        "tokens": size.tokens,
        "steps": size.steps,
    }
