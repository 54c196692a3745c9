"""The arms of a trial at the sizes that it considers, once they are known to be a fair match."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

import lmloom
from lmloom_analysis import metrics
from lmloom_analysis.runs import Run, run_of
from lmloom_analysis.settings import Settings, shown
from lmloom_analysis.spreading import Pool
from lmloom_analysis.trials.arms import Arm, Outcome, Size, digest
from lmloom_analysis.trials.tuning import RATE

FEWEST_STEPS = 200

_LOWEST_RUNG = 24
_REAL_GAIN = 1.2


@attrs.frozen
class Metric:
    name: str
    direction: str

    @property
    def sign(self) -> int:
        return 1 if self.direction == "lower" else -1

    def loss(self, figures: Mapping[str, float | None]) -> float:
        """Less is better, whichever way the figure goes."""
        return math.inf if (value := figures.get(self.name)) is None else self.sign * value


class Field:
    """The baseline is arm 0. `lowest` is the first rung at which every arm takes enough steps."""

    def __init__(
        self,
        baseline: Arm,
        candidates: Mapping[str, Settings],
        pool: Pool,
        pilots: dict[str, Outcome],
        tune: Sequence[str] = (),
        metric: str | None = None,
    ) -> None:
        self.pool, self.pilots, self._asked = pool, pilots, metric
        self.keys = list(dict.fromkeys([RATE, *tune]))
        self.sizes: dict[int, list[Size]] = {}
        self.stretches: Mapping[int, int] = {}
        self.arms = [baseline]
        self.arms += [attrs.evolve(baseline, name=k, variant=v) for k, v in candidates.items()]
        self.checked = pool.map(lambda arm: pool.call(arm.check), self.arms)
        self._refuse_if_unfit()
        # A budget might plan a table of n-grams, which suits one optimizer and has no FLOPs.
        self._pin("model.embedding", self.checked[0]["spec"]["model"]["embedding"])

    def _refuse_if_unfit(self) -> None:
        baseline = self.checked[0]["spec"]
        for arm, spec in zip(self.arms, (each["spec"] for each in self.checked), strict=True):
            if not spec["data"]["validation"]:
                raise lmloom.LmloomError("a trial needs validation data, and data.validation is 0")
            if spec["seed"] != baseline["seed"] or "budget" in spec["train"]:
                raise lmloom.LmloomError(f"{arm.name} sets the seed or the budget, as a trial does")

    def _pin(self, key: str, value: object) -> None:
        self.arms = [attrs.evolve(a, overrides={**a.overrides, key: value}) for a in self.arms]

    def admit(self, stretches: Mapping[int, int]) -> None:
        """Find the lowest rung, and try every arm there. Any that is unfit is refused.

        `stretches` has the rungs of an earlier plan, which stay as they were.
        """
        self.lowest, self.stretches, self.sizes = _LOWEST_RUNG, stretches, {}
        while (steps := fewest_steps(self.at(self.lowest))) < FEWEST_STEPS:
            self.lowest += max(math.floor(math.log2(FEWEST_STEPS / steps)), 1)
        self.sizes = {self.lowest: self.at(self.lowest)}
        self._check_keys()
        runs = self.pool.map(lambda index: self._pilot(self.lowest, index), range(len(self.arms)))
        self.metric = _common_metric(runs, self._asked)
        vocabulary = self.at(self.lowest)[0].setting("tokenizer.vocab_size")
        if vocabulary and not metrics.is_portable(runs[0], self.metric.name):
            self._pin("tokenizer.vocab_size", vocabulary)  # Or the sizes could not be compared.

    def _check_keys(self) -> None:
        """Each arm tunes those of the settings that it has."""
        sizes, tune = self.at(self.lowest), self.keys[1:]
        for key in tune:
            values = [value for size in sizes if (value := size.setting(key)) is not None]
            if not values:
                raise lmloom.LmloomError(f'--tune: no arm has a setting "{key}"')
            if wrong := [each for each in values if not (isinstance(each, float) and each > 0)]:
                raise lmloom.LmloomError(
                    f"--tune takes a rate or a strength that starts above 0, and {key} is "
                    f"{shown(wrong[0])}. To try a size or a choice, use --try."
                )
        self.shares = [
            {k for k in tune if size.setting(k) and self.pool.call(arm.is_share, k)}
            for arm, size in zip(self.arms, sizes, strict=True)
        ]

    def at(self, rung: int) -> list[Size]:
        if rung not in self.sizes:
            self.sizes[rung] = [*map(self._with_aims, self._sized(rung))]
        return self.sizes[rung]

    def _with_aims(self, size: Size) -> Size:
        """To tune other settings, or for another figure, is another experiment."""
        aims = [*filter(size.setting, self.keys[1:]), *filter(None, [self._asked])]
        return attrs.evolve(size, experiment=digest(size.experiment, *aims)) if aims else size

    def _sized(self, rung: int) -> list[Size]:
        """A candidate whose steps are dear may get too few. Then all get a smaller plan's batch."""

        def stretched(stretch: int) -> list[Size]:
            return self.pool.map(lambda arm: self.pool.call(arm.size, 2**rung, stretch), self.arms)

        sizes = stretched(self.stretches.get(rung, 1))
        while rung not in self.stretches and fewest_steps(sizes) < FEWEST_STEPS <= sizes[0].steps:
            longer = stretched(2 * sizes[0].stretch)
            if longer[0].steps < _REAL_GAIN * sizes[0].steps:  # The spec fixes the batch.
                break
            sizes = longer
        return sizes

    def survey(self, rung: int) -> None:
        """Find out what a run of each arm costs at that rung."""
        new = [i for i, size in enumerate(self.at(rung)) if size.experiment not in self.pilots]
        self.pool.map(lambda index: self._pilot(rung, index), new)

    def _pilot(self, rung: int, index: int) -> Run:
        size, arm = self.at(rung)[index], self.arms[index]
        try:
            (outcome, record), start_up = self.pool.timed(arm.pilot, size)
        except lmloom.LmloomError as error:
            raise lmloom.LmloomError(f"{arm.name}: {error}") from None
        self.pilots.setdefault(size.experiment, attrs.evolve(outcome, wall=outcome.wall + start_up))
        return run_of(Path(arm.name), record)


def fewest_steps(sizes: Sequence[Size]) -> int:
    return min(size.steps for size in sizes)


def _common_metric(runs: Sequence[Run], asked: str | None) -> Metric:
    """That of `compare`, but bits per byte where it can be, as the vocabulary grows with size."""
    groups = list(metrics.comparable_groups(runs, asked))
    if len(groups) > 1:
        apart = next(members[0].path for _, members in groups if runs[0] not in members)
        why = metrics.why_not_ranked(groups)[0]
        raise lmloom.LmloomError(f"{apart} cannot be compared with the baseline, as {why}")
    name, in_bytes = groups[0][0], "bits_per_byte"
    if name == "loss" and not asked:
        fits = (metrics.is_portable(run, in_bytes) and run.figures.get(in_bytes) for run in runs)
        name = in_bytes if all(fits) else name
    return Metric(name, metrics.direction(runs, name))
