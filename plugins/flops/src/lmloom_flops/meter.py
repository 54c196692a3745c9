"""The FLOPs of a whole run, from some of its steps, as counting makes a step slower.

The sizes of each step's batch, and its kind, are known for next to nothing. Steps are counted
whenever those are new, and besides from all over the run: few while each costs what was expected,
and more when it does not. The others are priced from those.
"""

import contextlib
import math
import random
import statistics
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import attrs
import cattrs
import numpy as np
import torch
from torch import Tensor

import lmloom
from lmloom_flops.cost import WARM_UP, Count, by_module
from lmloom_flops.counter import OPTIMIZER, Counter, active_counter, counting, nodes_made

_TOLERANCE = 0.001  # of the whole run, for the steps between two that are counted
_OVERHEAD = 0.005  # of the run's time, at which to aim where its steps cost alike
_OPERATOR, _COUNTING = 10e-6, 25e-6  # seconds that it takes to call one, and to count it
_RATES = {"cpu": 1e11, "cuda": 1e14}  # FLOPs a second, roughly
_SURPRISE = 0.05  # of a step, if nothing foretold it
_AT_START, _AFTER_SURPRISE = 12, 100  # steps
_GROWTH = 12  # of the gap between two counts, at most
_LEVERAGE = 2  # of a step that is priced, at most
_FITTED, _SIGHTINGS = 32, 8  # steps, at most


class OperatorMeter(lmloom.FlopMeter):
    """Counts the arithmetic of torch's operators in a sample of the steps, and prices the rest."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._latest: Count | None = None
        self._both_ways = False
        self._publish()

    def _publish(self) -> None:
        """Show the tally in the attributes that lmloom reads."""
        self.total = self._tally.total
        self.problem = (
            f"cannot count the FLOPs of {self._tally.unknown}. Put it in a block "
            "`with lmloom.declared_flops(N):`"
        )

    @contextlib.contextmanager
    def counting(
        self,
        passes: Sequence[lmloom.Batch],
        progress: lmloom.Progress,
        replica: lmloom.Replica,
        state: Callable[[], list[Tensor]],
        *,
        always: bool,
    ) -> Iterator[None]:
        tally, world = self._tally, replica.world
        if tally.total is None:
            yield
            return
        self._both_ways = progress.model.spec.encoder.direction == "bidirectional"
        sizes, tokens = Sizes.of(passes, self._both_ways), progress.tokens
        counts = always or tally.wants_count(sizes, progress)
        nodes, versions = nodes_made(), [(weakref.ref(t), t._version) for t in state()]
        with counting() if counts else contextlib.nullcontext() as counter:
            yield
        sizes = sizes._replace(scored=progress.tokens - tokens)
        own = nodes_made() - nodes, _writes(versions, state())
        kind = " ".join(str(world.total(number)) for number in own)

        if counter is None:
            tally.add_guess(sizes, kind, progress.step)
        else:
            self._add_count(counter, sizes, kind, progress, replica)
        self._publish()

    def _add_count(
        self,
        counter: Counter,
        sizes: "Sizes",
        kind: str,
        progress: lmloom.Progress,
        replica: lmloom.Replica,
    ) -> None:
        """Add up what every process has counted in a step."""
        self._latest = Count(counter.totals(), counter.declared)
        world, own = replica.world, math.fsum(self._latest.by_place.values())
        self.declared = self._latest.declared / max(own, 1)
        if replica.repeats_update and not world.is_main:
            own -= self._latest.by_place.get(OPTIMIZER, 0)
        shares = world.all_gather((own, counter.operators, counter.unknown))
        if unknown := next((unknown for _, _, unknown in shares if unknown), None):
            self._tally.total, self._tally.unknown = None, unknown
            return
        flops = float(round(sum(flops for flops, _, _ in shares)))
        affordable = _affordable_gap(flops / world.size, shares[0][1], progress.model.device)
        self._tally.add_count(Step(sizes, kind, flops), progress, affordable)

    @contextlib.contextmanager
    def charging(self, work: str) -> Iterator[None]:
        counter = active_counter()
        places = counter.places if counter else []
        places.append(OPTIMIZER if work == "optimizer" else "")
        try:
            yield
        finally:
            places.pop()

    def price(self, passes: Sequence[lmloom.Batch]) -> float | None:
        prices, sizes = self._tally.prices, Sizes.of(passes, self._both_ways)
        if self.total is None or not prices.foresees(sizes):
            return None
        usual = prices.recent[WARM_UP:] or prices.recent[-1:]
        return statistics.fmean(prices.resized(step, sizes.like(step)) for step in usual)

    def cost(
        self,
        model: lmloom.Network,
        take_step: Callable[[lmloom.Batch], None],
        batches: Callable[[int], lmloom.Batch] | None,
        context: int,
    ) -> dict[str, Any]:
        def count(batch: lmloom.Batch) -> Count:
            take_step(batch)
            if self.total is None or self._latest is None:
                raise lmloom.LmloomError(f"{self.problem}.")
            return self._latest

        return by_module(model, count, batches, context)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = cattrs.unstructure(self._tally)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tally = cattrs.structure(state, Tally)
        self._publish()


class Sizes(NamedTuple):
    """What the cost of a step is linear in, as a rule.

    An objective may mask tokens or write its own, so only the step tells how many are `scored`.
    """

    inputs: float
    targets: float
    pairs: float
    scored: float

    @classmethod
    def of(cls, passes: Sequence[lmloom.Batch], both_ways: bool) -> Self:
        inputs, targets = sum(batch.ids.numel() for batch in passes), sum(map(_targets, passes))
        return cls(inputs, targets, sum(_pairs(batch, both_ways) for batch in passes), targets)

    def like(self, step: "Step") -> Self:
        """These sizes, if the objective scores as many tokens for each target as in the `step`."""
        return self._replace(scored=step.sizes.scored * self.targets / max(step.sizes.targets, 1))


def _targets(batch: lmloom.Batch) -> int:
    is_whole = batch.real is None and batch.scored is None
    return batch.ids.numel() if is_whole else int(batch.scored_mask.sum())


def _pairs(batch: lmloom.Batch, both_ways: bool) -> int:
    """The pairs of a query and a key in one document. Only reading `both_ways` masks padding."""
    keys = batch.real if both_ways else None
    if batch.documents is None:
        return (batch.ids.numel() if keys is None else int(keys.sum())) * batch.ids.shape[1]
    starts = batch.documents != batch.documents.roll(1, 1)
    starts[:, 0] = True
    owners = starts.flatten().cumsum(0)
    seen_by = owners.bincount()[owners]
    return int((seen_by if keys is None else seen_by[keys.flatten()]).sum())


class Step(NamedTuple):
    """A step of a run. Its `kind` is the nodes that it gave autograd, and its writes to state."""

    sizes: Sizes
    kind: str
    flops: float

    @property
    def nodes(self) -> str:
        return self.kind.split()[0]


@attrs.define
class Prices:
    """A step costs what the `latest` of its kind did, corrected for its sizes by a linear fit."""

    latest: dict[str, Step] = attrs.Factory(dict)
    recent: list[Step] = attrs.Factory(list)
    slopes: list[float] = attrs.Factory(list)

    def add(self, step: Step) -> None:
        self.latest[step.kind], self.recent = step, [*self.recent[-_FITTED:], step]
        alike = [other for other in self.recent if other.kind == step.kind]
        fitted = alike if len(alike) > len(Sizes._fields) + 1 else self.recent
        changes = np.diff([[*other.sizes, other.flops] for other in fitted], axis=0)
        scales = np.maximum(step.sizes, 1)
        fit = np.linalg.lstsq(changes[:, :-1] / scales, changes[:, -1], rcond=1e-9)[0]
        self.slopes = (fit / scales).tolist()

    def of(self, sizes: Sizes, kind: str) -> float:
        """A kind that was never counted goes by one with as many nodes, if there is one."""
        alike = (step for step in reversed(self.recent) if kind.startswith(f"{step.nodes} "))
        return self.resized(self.latest.get(kind) or next(alike, self.recent[-1]), sizes)

    def resized(self, step: Step, sizes: Sizes) -> float:
        changes = zip(self.slopes, sizes, step.sizes, strict=True)
        return max(step.flops + sum(slope * (new - old) for slope, new, old in changes), 0)

    def foresees(self, sizes: Sizes) -> bool:
        """Whether a step that is yet to be taken can be priced."""
        return bool(self.recent) and self.covers(sizes.like(self.recent[-1]))

    def covers(self, sizes: Sizes) -> bool:
        """Whether these sizes are a mix of those counted, whose weights magnify no error much."""
        if sizes == self.recent[-1].sizes:
            return True
        rows = np.array([(1, *step.sizes) for step in self.recent] + [(1, *sizes)], float)
        rows /= np.maximum(rows[-1], 1)
        weights = np.linalg.lstsq(rows[:-1].T, rows[-1], rcond=1e-9)[0]
        return np.allclose(weights @ rows[:-1], rows[-1]) and weights @ weights <= _LEVERAGE


@attrs.define
class Tally:
    """The FLOPs of a run so far, and when to count again. A checkpoint stores these fields.

    `total` is None after work that could not be counted, which `unknown` names.

    `guessed` has the steps whose price the next count may yet correct. `sightings` has those at
    which a kind of step was taken that has never been counted. Every step is counted up to
    `closely_until`: at the start, if that is affordable, and after one that differed from its twin.
    """

    total: float | None = 0.0
    unknown: str | None = None
    prices: Prices = attrs.Factory(Prices)
    guessed: list[Step] = attrs.Factory(list)
    sightings: dict[str, list[int]] = attrs.Factory(dict)
    due: list[int] = attrs.Factory(list)
    gap: float = 1.0
    closely_until: int = 0

    def wants_count(self, sizes: Sizes, progress: lmloom.Progress) -> bool:
        """Whether the step that is about to be taken has to be counted."""
        number = progress.step + 1
        is_stale = len(self.guessed) > self.gap / 3 or len(self.prices.recent) == 1
        is_due = number in self.due or (number == progress.steps and is_stale)
        return is_due or number <= self.closely_until or not self.prices.foresees(sizes)

    def add_count(self, step: Step, progress: lmloom.Progress, affordable: float) -> None:
        """Add a step that was counted. One in every `affordable` could be, at little cost."""
        twin = self.prices.latest.get(step.kind)
        same_sizes = twin and twin.sizes == step.sizes
        if twin and same_sizes and abs(step.flops - twin.flops) > _SURPRISE * step.flops:
            self.closely_until = progress.step + _AFTER_SURPRISE
        elif progress.step == 1 and progress.steps >= _AT_START * affordable:
            self.closely_until = _AT_START
        self._schedule(progress, self._settle(step), affordable)

    def add_guess(self, sizes: Sizes, kind: str, number: int) -> None:
        """Add a step that was not counted, and look out for the next of its kind if that is new.

        A new kind may last, come again at random, or come again after as many steps.
        One that counting itself changes, as a compiled one, is priced like the latest count.
        """
        assert self.total is not None
        lasts = bool(self.guessed) and self.guessed[-1].kind == kind
        self.guessed.append(Step(sizes, kind, self.prices.of(sizes, kind)))
        self.total += self.guessed[-1].flops
        if self._is_sought(kind):
            seen = self.sightings.setdefault(kind, [])
            seen.append(number)
            as_first = [step.nodes for step in self.prices.recent] == [self.guessed[-1].nodes]
            if not as_first and (len(seen) < 3 or not lasts):  # The first step makes the state.
                self.due += range(number + 1, number + 1 + len(seen))
                self.due += [2 * number - before for before in seen[-2:-1]]

    def _is_sought(self, kind: str) -> bool:
        return kind not in self.prices.latest and len(self.sightings.get(kind, ())) < _SIGHTINGS

    def _settle(self, step: Step) -> float:
        """Correct the guesses by this count, and return the share by which it was misjudged."""
        assert self.total is not None
        prices, known = self.prices, step.kind in self.prices.latest
        expected = prices.of(step.sizes, step.kind) if prices.recent else step.flops
        prices.add(step)
        guessed, self.guessed = self.guessed, []
        for sizes, kind, guess in guessed:
            price = prices.of(sizes, kind)
            if self._is_sought(kind):  # Only a new kind can say more of it, and no later drift.
                price = guess if known else price
                self.guessed.append(Step(sizes, kind, price))
            elif known:  # A step between two counts takes their mean.
                price = (price + guess) / 2
            self.total += price - guess
        self.total += step.flops
        return abs(step.flops - expected) / max(step.flops, 1)

    def _schedule(self, progress: lmloom.Progress, error: float, affordable: float) -> None:
        """Choose the next step to count: never by a timing, and at gaps that fit no cycle."""
        number = progress.step
        longest = min(max(affordable, progress.steps / 100), max(progress.steps / 2, _GROWTH))
        accurate = _TOLERANCE * progress.steps / max(error, 1e-9)
        self.gap = max(min(_GROWTH * self.gap, accurate, longest), 1)
        luck = random.Random(f"{progress.model.spec.seed} {number}").uniform(0.5, 1.5)
        self.due = [step for step in self.due if step > number and self.guessed]
        self.due.append(number + max(round(self.gap * luck), 1))


def _affordable_gap(flops: float, operators: int, device: torch.device) -> float:
    seconds = operators * _OPERATOR + flops / _RATES.get(device.type, 1e12)
    return max(operators * _COUNTING / seconds / _OVERHEAD, 25)


def _writes(before: Sequence[tuple[weakref.ref[Tensor], int]], state: Sequence[Tensor]) -> int:
    """How often the tensors of the `state` have been changed in place, or replaced."""
    versions = {id(tensor): version for ref, version in before if (tensor := ref()) is not None}
    return sum(t._version - versions[id(t)] if id(t) in versions else 1 for t in state)
