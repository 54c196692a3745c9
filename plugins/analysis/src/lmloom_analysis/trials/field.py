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
from lmloom_analysis.trials.matching import MATCHES, Match
from lmloom_analysis.trials.tuning import RATE

FEWEST_STEPS = 200
OTHER_MATCHES = "A trial needs no count with --match tokens or --match time."

_LOWEST_RUNG = 24
_REAL_GAIN = 1.2
_BROKEN = {
    "causal": "it sees the future, and would win",
    "simplex": "its projection gives no probabilities, so its figures mean nothing",
    "round-trip": "its tokenizer claims to be lossless and loses text, which is then not predicted",
}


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
        match: Match = MATCHES["flops"],
    ) -> None:
        self.pool, self.pilots, self._asked, self.match = pool, pilots, metric, match
        self.keys = list(dict.fromkeys([RATE, *tune]))
        self.sizes: dict[int, list[Size]] = {}
        self.stretches: Mapping[int, int] = {}
        self.arms = [baseline]
        self.arms += [attrs.evolve(baseline, name=k, variant=v) for k, v in candidates.items()]
        settled = pool.map(lambda arm: pool.call(arm.settled), self.arms)
        self.arms, self.checked = [arm for arm, _ in settled], [found for _, found in settled]
        self._refuse_if_unfit()
        # An experiment's hash leaves out callbacks that should only watch. But one may be the idea.
        callbacks = [_callbacks_of(found) for found in self.checked]
        for index, own in enumerate(callbacks):
            if own != callbacks[0]:
                self.arms[index] = attrs.evolve(self.arms[index], callbacks=own)
        # A budget might plan a table of n-grams, which suits one optimizer and has no FLOPs.
        self._pin("model.embedding", self.checked[0]["spec"]["model"]["embedding"])

    def _refuse_if_unfit(self) -> None:
        baseline = self.checked[0]["spec"]
        for arm, spec in zip(self.arms, (each["spec"] for each in self.checked), strict=True):
            if not spec["data"]["validation"]:
                raise lmloom.LmloomError("a trial needs validation data, and data.validation is 0")
            if spec["seed"] != baseline["seed"] or "budget" in spec["train"]:
                raise lmloom.LmloomError(f"{arm.name} sets the seed or the budget, as a trial does")
            if spec.get("task", {}).get("type") != baseline.get("task", {}).get("type"):
                raise lmloom.LmloomError(
                    f"{arm.name} cannot be compared with the baseline, as their tasks differ"
                )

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
        indices = range(len(self.arms))
        pilots = self.pool.map(lambda i: self._pilot(self.at(self.lowest)[i], i), indices)
        faults, runs = zip(*pilots, strict=True)
        self.models = [run.record["models"] for run in runs]
        self.tokenizers = [run.record["tokenizer"] for run in runs]
        self.metric = self._judged_by(runs, faults)
        self._portable = metrics.is_portable(runs[0], self.metric.name)
        for arm, found in zip(self.arms, faults, strict=True):
            if reason := self.objection(found):
                raise lmloom.LmloomError(f"{arm.name}: {reason}")
        if self.match.name == "flops" and any(self.pool.map(self._hides_work, indices)):
            self._pin("train.count_every_step", True)
        vocabulary = self.at(self.lowest)[0].setting("tokenizer.vocab_size")
        if vocabulary and not self._portable:
            self._pin("tokenizer.vocab_size", vocabulary)  # Or the sizes could not be compared.

    def _hides_work(self, index: int) -> bool:
        return self.pool.call(self.arms[index].hides_work, self.at(self.lowest)[index])

    @property
    def counts_every_step(self) -> bool:
        """Whether the trial has had to ask for that, after which times say nothing of the arms."""
        pinned = self.arms[0].overrides.get("train.count_every_step")
        return bool(pinned) and self.match.name == "flops"

    def _judged_by(self, runs: Sequence[Run], faults: Sequence[Mapping[str, str]]) -> Metric:
        """A tokenizer that loses text counts as lossy, whatever it claims. Arms may share one."""
        lossy = [
            (run, found["round-trip"])
            for run, found in zip(runs, faults, strict=True)
            if "round-trip" in found
        ]
        for run, _ in lossy:
            run.record["lossless"] = False
        try:
            return _common_metric(runs, self._asked)
        except lmloom.LmloomError:
            if not lossy or len(set(self.tokenizers)) == 1:
                raise
            run, example = lossy[0]
            raise lmloom.LmloomError(f"{run.path}: {_BROKEN['round-trip']}: {example}") from None

    def objection(self, faults: Mapping[str, str]) -> str | None:
        """Why a model with those faults cannot be judged. Only some bear on this trial's figure."""
        name = self.metric.name
        reasons = _BROKEN | {name: f"its objective or its projection gives a false {name}"}
        bearing = ["causal", "simplex", *(["round-trip"] if self._portable else []), name]
        return next((f"{reasons[law]}: {faults[law]}" for law in bearing if law in faults), None)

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
            self.sizes[rung] = self._sized(rung)
        return self.sizes[rung]

    def _with_aims(self, size: Size) -> Size:
        """To match something else, tune more or aim at another figure is another experiment."""
        aims = [self.match.name, *filter(size.setting, self.keys[1:]), self._asked]
        return attrs.evolve(size, experiment=digest(size.experiment, *aims))

    def _sized(self, rung: int) -> list[Size]:
        """A candidate whose steps are dear may get too few. Then all get a smaller plan's batch."""

        def stretched(stretch: int) -> list[Size]:
            own = self.pool.map(lambda arm: self.pool.call(arm.size, 2**rung, stretch), self.arms)
            return self._matched([*map(self._with_aims, own)])

        sizes = stretched(self.stretches.get(rung, 1))
        while rung not in self.stretches and fewest_steps(sizes) < FEWEST_STEPS <= sizes[0].steps:
            longer = stretched(2 * sizes[0].stretch)
            if longer[0].steps < _REAL_GAIN * sizes[0].steps:  # The spec fixes the batch.
                break
            sizes = longer
        return sizes

    def _matched(self, sizes: list[Size]) -> list[Size]:
        """Each comes with the steps for its FLOPs, and gets those for what the trial matches."""
        baseline = sizes[0]
        if self.match.name == "flops":
            for arm, size in zip(self.arms, sizes, strict=True):
                if size.uncounted:
                    raise lmloom.LmloomError(f"{arm.name}: {size.uncounted} {OTHER_MATCHES}")
            return sizes
        if self.match.is_timed and baseline.steps >= FEWEST_STEPS:
            self._survey(sizes)
            spent = [self.pilots[size.experiment].scaled(size.steps).seconds for size in sizes]
        else:
            spent = [size.tokens for size in sizes]
        pairs = zip(sizes, spent, strict=True)
        return [size.with_steps(size.steps * spent[0] / own) for size, own in pairs]

    def survey(self, rung: int) -> None:
        """Find out what a run of each arm costs at that rung."""
        self._survey(self.at(rung))

    def _survey(self, sizes: Sequence[Size]) -> None:
        new = [i for i, size in enumerate(sizes) if size.experiment not in self.pilots]
        self.pool.map(lambda index: self._pilot(sizes[index], index), new)

    def _pilot(self, size: Size, index: int) -> tuple[Mapping[str, str], Run]:
        """The faults of its model, and its record."""
        arm = self.arms[index]
        try:
            (outcome, record), start_up = self.pool.timed(arm.pilot, size)
        except lmloom.LmloomError as error:
            raise lmloom.LmloomError(f"{arm.name}: {error}") from None
        self.pilots.setdefault(size.experiment, attrs.evolve(outcome, wall=outcome.wall + start_up))
        return outcome.faults, run_of(Path(arm.name), record)


def _callbacks_of(checked: Settings) -> str:
    code = [own for name, own in checked["code"].items() if name.startswith("callback")]
    return str([*checked["spec"].get("callback", []), *code])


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
