"""The FLOPs of a whole run, from some of its steps, as counting makes a step slower.

The sizes of each step's batch, and its kind, are known for next to nothing. Steps are counted
whenever those are new, and besides from all over the run: few while each costs what was expected,
and more when it does not. The others are priced from those.
"""

import contextlib
import random
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import attrs
import cattrs
import numpy as np
import torch
from torch import Tensor

from lmloom._flops.counter import OPTIMIZER, Counter, nodes_made
from lmloom._flops.counting import counting
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.callback import Progress
from lmloom._training.optimization import Optimizers

_TOLERANCE = 0.001  # of the whole run, for the steps between two that are counted
_OVERHEAD = 0.005  # of the run's time, at which to aim where its steps cost alike
_OPERATOR, _COUNTING = 10e-6, 25e-6  # seconds that it takes to call one, and to count it
_RATES = {"cpu": 1e11, "cuda": 1e14}  # FLOPs a second, roughly
_SURPRISE = 0.05  # of a step, if nothing foretold it
_AT_START, _AFTER_SURPRISE = 12, 100  # steps
_GROWTH = 12  # of the gap between two counts, at most
_FITTED, _SIGHTINGS = 32, 8  # steps, at most


class Sizes(NamedTuple):
    """What the cost of a batch is linear in, as a rule."""

    inputs: float
    targets: float
    pairs: float

    @classmethod
    def of(cls, batch: Batch) -> Self:
        inputs, whole = batch.ids.numel(), batch.real is None and batch.scored is None
        targets = inputs if whole else int(batch.scored_mask.sum())
        return cls(inputs, targets, inputs * batch.ids.shape[1])


class Step(NamedTuple):
    """Its `kind` has the number of nodes that it gave autograd, and that of its writes to state."""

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

    def covers(self, sizes: Sizes) -> bool:
        """Whether the sizes of the counted steps have varied in every way that these do."""
        if not self.recent or sizes == self.recent[-1].sizes:
            return bool(self.recent)
        rows = np.array([(1, *step.sizes) for step in self.recent] + [(1, *sizes)], float)
        rows /= np.maximum(rows[-1], 1)
        return bool(np.linalg.matrix_rank(rows) == np.linalg.matrix_rank(rows[:-1]))


@attrs.define
class FlopMeter:
    """`total` is None after work that could not be counted, which `unknown` names.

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

    @contextlib.contextmanager
    def step(
        self, batch: Batch, progress: Progress, optimizers: Optimizers, *, always: bool = False
    ) -> Iterator[Counter | None]:
        if self.total is None:
            yield None
            return
        number, parallel = progress.step + 1, optimizers.parallel
        world, sizes = parallel.world, Sizes.of(batch)
        is_stale = len(self.guessed) > self.gap / 3 or len(self.prices.recent) == 1
        is_due = number in self.due or (number == progress.steps and is_stale)
        always |= progress.model.spec.train.count_every_step or number <= self.closely_until
        counts = always or is_due or not self.prices.covers(sizes)

        nodes, versions = nodes_made(), [(weakref.ref(t), t._version) for t in optimizers.state()]
        with counting() if counts else contextlib.nullcontext() as counter:
            yield counter
        own = nodes_made() - nodes, _writes(versions, optimizers.state())
        kind = " ".join(str(world.total(number)) for number in own)
        if counter is None:
            self._guess(sizes, kind, number)
            return

        repeated = 0 if parallel.sharded or world.is_main else counter.totals().get(OPTIMIZER, 0)
        shares = world.all_gather((counter.total - repeated, counter.operators, counter.unknown))
        if unknown := next((unknown for _, _, unknown in shares if unknown), None):
            self.total, self.unknown = None, unknown
            return
        flops = float(round(sum(flops for flops, _, _ in shares)))
        affordable = _affordable_gap(flops / world.size, shares[0][1], progress.model.device)
        twin = self.prices.latest.get(kind)
        if twin and twin.sizes == sizes and abs(flops - twin.flops) > _SURPRISE * flops:
            self.closely_until = number + _AFTER_SURPRISE
        elif number == 1 and progress.steps >= _AT_START * affordable:
            self.closely_until = _AT_START
        self._schedule(progress, self._settle(Step(sizes, kind, flops)), affordable)

    def _guess(self, sizes: Sizes, kind: str, number: int) -> None:
        """A new kind of step may last, come again at random, or come again after as many steps.

        One that counting itself changes, as a compiled one, is priced like the latest count.
        """
        assert self.total is not None
        lasts = bool(self.guessed) and self.guessed[-1].kind == kind
        self.guessed.append(Step(sizes, kind, self.prices.of(sizes, kind)))
        self.total += self.guessed[-1].flops
        if self._is_sought(kind):
            (seen := self.sightings.setdefault(kind, [])).append(number)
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
                self.guessed.append(Step(sizes, kind, price := guess if known else price))
            elif known:  # A step between two counts takes their mean.
                price = (price + guess) / 2
            self.total += price - guess
        self.total += step.flops
        return abs(step.flops - expected) / max(step.flops, 1)

    def _schedule(self, progress: Progress, error: float, affordable: float) -> None:
        """No timing decides, so that a run repeats. The gaps vary, so as not to fit any cycle."""
        number = progress.step
        longest = min(max(affordable, progress.steps / 100), max(progress.steps / 2, _GROWTH))
        accurate = _TOLERANCE * progress.steps / max(error, 1e-9)
        self.gap = max(min(_GROWTH * self.gap, accurate, longest), 1)
        luck = random.Random(f"{progress.model.spec.seed} {number}").uniform(0.5, 1.5)
        self.due = [step for step in self.due if step > number and self.guessed]
        self.due.append(number + max(round(self.gap * luck), 1))

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = cattrs.unstructure(self)
        return state

    @classmethod
    def from_state_dict(cls, state: dict[str, Any] | None) -> Self:
        """A run that began under another count, or none, cannot go on with this one."""
        return cattrs.structure(state, cls) if state else cls(total=None)


def _affordable_gap(flops: float, operators: int, device: torch.device) -> float:
    seconds = operators * _OPERATOR + flops / _RATES.get(device.type, 1e12)
    return max(operators * _COUNTING / seconds / _OVERHEAD, 25)


def _writes(before: Sequence[tuple[weakref.ref[Tensor], int]], state: Sequence[Tensor]) -> int:
    """How often its tensors have been changed in place, or replaced."""
    versions = {id(tensor): version for ref, version in before if (tensor := ref()) is not None}
    return sum(t._version - versions[id(t)] if id(t) in versions else 1 for t in state)
