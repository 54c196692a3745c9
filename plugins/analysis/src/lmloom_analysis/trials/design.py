"""The arms of a trial at the sizes that it considers, once they are known to be a fair match."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import attrs

import lmloom
from lmloom_analysis import metrics
from lmloom_analysis.executors import Pool
from lmloom_analysis.runs import Run, run_of
from lmloom_analysis.settings import Settings, digest, scientific, shown
from lmloom_analysis.trials.arms import Arm, Outcome, Setup, Size
from lmloom_analysis.trials.ladder import OwnSize, in_order
from lmloom_analysis.trials.matching import MATCHES, Match
from lmloom_analysis.trials.tuning import RATE

T = TypeVar("T")

FEWEST_STEPS = 200
OTHER_MATCHES = "A trial needs no count with --match tokens or --match time."

_SMALLEST_SIZE = 24
_REAL_GAIN = 1.2
_TIE_BREAKER = 1e-9  # times the loss. An accuracy is the same at every rate that learns nothing.
_VOCABULARY = "tokenizer.vocab_size"
_TRAINED_ON = ("train", "sources", "unlabelled", "held_out_copies")  # keys of the data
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

    def untied(self, figures: Mapping[str, float | None]) -> float:
        """Like `loss`, but runs with the same accuracy are ranked by their cross-entropy."""
        return self.loss(figures) + _TIE_BREAKER * (figures.get("loss") or 0)


class Design:
    """The arms, of which the baseline is number 0, and how each is set up at each size.

    At size n a run of the baseline has 2**n FLOPs, or any that `lengths` gives for n, unless n
    counts along the user's own `ladder`. `smallest` is the first size at which every arm takes
    enough steps. `without` is a sentence about any part that all arms have had to give up.
    Designs that share `answers` ask each arm each question once.
    """

    def __init__(
        self,
        arms: Sequence[Arm],
        pool: Pool,
        pilots: dict[str, Outcome],
        tune: Sequence[str] = (),
        metric: str | None = None,
        match: Match = MATCHES["flops"],
        sizes: Sequence[OwnSize] = (),
        without: str | None = None,
        answers: dict[str, Any] | None = None,
    ) -> None:
        self.pool, self.pilots, self._asked, self.match = pool, pilots, metric, match
        self.without, self._answers = without, {} if answers is None else answers
        self.fewest_steps = FEWEST_STEPS
        self.keys = list(dict.fromkeys([RATE, *tune]))
        self.setups: dict[int, list[Setup]] = {}
        self.stretches: Mapping[int, int] = {}
        self.lengths: Mapping[int, int] = {}
        settled = pool.map(lambda arm: self._ask(arm, Arm.settled), arms)
        self.arms: list[Arm] = [arm for arm, _ in settled]
        self.checked = [found for _, found in settled]
        self._refuse_if_unfit()
        # An experiment's hash leaves out callbacks that should only watch. But one may be the idea.
        for index, found in enumerate(self.checked):
            self.arms[index] = attrs.evolve(self.arms[index], callbacks=_callbacks_of(found))
        for own in sizes:
            own.refuse_if_it_sets(self.keys)
        self._own_sizes = sizes
        self.ladder = self._ladder()

    def _ask(self, arm: Arm, question: Callable[..., T], *arguments: object) -> T:
        return cast(T, self._once(self.pool.call, question, arm, *arguments))

    def _once(self, call: Callable[..., Any], *arguments: object) -> Any:
        if (key := repr(arguments)) not in self._answers:
            self._answers[key] = call(*arguments)
        return self._answers[key]

    def _ladder(self) -> list[Size]:
        pool, baseline = self.pool, self.arms[0]
        return in_order(pool.map(lambda own: pool.call(own.size_for, baseline), self._own_sizes))

    def _refuse_if_unfit(self) -> None:
        baseline = self.checked[0]["spec"]
        budget = baseline["train"]["budget"]
        for arm, spec in zip(self.arms, (found["spec"] for found in self.checked), strict=True):
            if not spec["data"]["validation"]:
                raise lmloom.LmloomError("a trial needs validation data, and data.validation is 0")
            if spec["seed"] != baseline["seed"] or spec["train"]["budget"] != budget:
                raise lmloom.LmloomError(f"{arm.name} sets the seed or the budget, as a trial does")
            if spec.get("task", {}).get("type") != baseline.get("task", {}).get("type"):
                raise lmloom.LmloomError(
                    f"{arm.name} cannot be compared with the baseline, as their tasks differ"
                )
            ours, theirs = baseline["data"], spec["data"]
            has_other_text = any(ours.get(key) != theirs.get(key) for key in _TRAINED_ON)
            if has_other_text and theirs.get("held_out_copies") == "keep":
                raise lmloom.LmloomError(
                    f'{arm.name} has other training data, and data.held_out_copies = "keep" would '
                    "let it train on the validation data"
                )

    def _pin(self, key: str, value: object) -> None:
        self.arms = [arm.pinned(key, value) for arm in self.arms]

    def admit(self, stretches: Mapping[int, int], smallest: int | None = None) -> None:
        """Try every arm at the `smallest` size that can be found. Any that is unfit is refused.

        `stretches` has the sizes of an earlier plan, which stay as they were.
        """
        self.stretches, self.setups = stretches, {}
        find = self._smallest_own if self.ladder else self._smallest_planned
        self.smallest = find() if smallest is None else smallest
        self.setups = {self.smallest: self.at(self.smallest)}
        self._check_keys()
        indices = range(len(self.arms))
        pilots = self.pool.map(lambda i: self._pilot(self.at(self.smallest)[i], i), indices)
        faults, runs = zip(*pilots, strict=True)
        self.models = [run.record["models"] for run in runs]
        self.tokenizers = [run.record["tokenizer"] for run in runs]
        self.bounds = [*map(metrics.is_bound, runs)]
        self.metric = self._judged_by(runs, faults)
        self._portable = metrics.is_portable(runs[0], self.metric.name)
        for arm, found in zip(self.arms, faults, strict=True):
            if reason := self.objection(found):
                raise lmloom.LmloomError(f"{arm.name}: {reason}")
        if self.match.name == "flops" and any(self.pool.map(self._hides_work, indices)):
            self._pin("train.count_every_step", True)
        if not self._portable:
            self._share_vocabulary()

    def _share_vocabulary(self) -> None:
        """Give all sizes the vocabulary of the smallest, or their figures could not be compared."""
        vocabulary = self.at(self.smallest)[0].setting(_VOCABULARY)
        if not vocabulary:
            return
        self._pin(_VOCABULARY, vocabulary)
        if not self.ladder:
            return
        self.ladder, self.setups = self._ladder(), {}  # A step has other FLOPs now.
        self._smallest_own()
        if any(setups[0].setting(_VOCABULARY) != vocabulary for setups in self.setups.values()):
            raise lmloom.LmloomError(
                f"all sizes have to share {_VOCABULARY}, as the {self.metric.name} depends on it"
            )

    def _smallest_planned(self) -> int:
        size = _SMALLEST_SIZE
        while (steps := fewest_steps(self.at(size))) < FEWEST_STEPS:
            size += max(math.floor(math.log2(FEWEST_STEPS / steps)), 1)
        return size

    def _smallest_own(self) -> int:
        for size in range(len(self.ladder)):
            for arm, setup in zip(self.arms, self.at(size), strict=True):
                if setup.steps < FEWEST_STEPS:
                    raise lmloom.LmloomError(
                        f"{arm.name} would get {setup.steps} steps at the size of "
                        f"{scientific(setup.flops)} FLOPs, and a run needs {FEWEST_STEPS}"
                    )
        return 0

    @property
    def most_passes(self) -> float:
        """The passes that the data is good for, as far as the sizes so far have shown."""
        return min(setups[0].most_passes for setups in self.setups.values())

    def _hides_work(self, index: int) -> bool:
        return self._ask(self.arms[index], Arm.hides_work, self.at(self.smallest)[index])

    @property
    def counts_every_step(self) -> bool:
        """Whether FLOPs had to be counted at every step, so that times say nothing of the arms."""
        pinned = self.arms[0].overrides.get("train.count_every_step")
        return bool(pinned) and self.match.name == "flops"

    def _judged_by(self, runs: Sequence[Run], faults: Sequence[Mapping[str, str]]) -> Metric:
        """Choose the metric. A tokenizer that loses text counts as lossy, whatever it claims."""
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
        """Refuse settings that cannot be tuned, and note which of each arm's must stay below 1."""
        setups, tune = self.at(self.smallest), self.keys[1:]
        for key in tune:
            values = [setup.setting(key) for setup in setups if setup.setting(key) is not None]
            if not values:
                raise lmloom.LmloomError(f'--tune: no arm has a setting "{key}"')
            wrong = [value for value in values if not (isinstance(value, float) and value > 0)]
            if wrong:
                raise lmloom.LmloomError(
                    f"--tune takes a rate or a strength that starts above 0, and {key} is "
                    f"{shown(wrong[0])}. To try a size or a choice, use --try."
                )
        self.shares = [
            {k for k in tune if setup.setting(k) and self.pool.call(arm.is_share, k)}
            for arm, setup in zip(self.arms, setups, strict=True)
        ]

    def at(self, size: int) -> list[Setup]:
        """The setup of each arm at a size."""
        if size not in self.setups:
            self.setups[size] = self._set_up(size)
        return self.setups[size]

    def _with_aims(self, setup: Setup) -> Setup:
        """Put the match, the tuned settings and the metric into an arm's `experiment`."""
        aims = [self.match.name, *filter(setup.setting, self.keys[1:]), self._asked]
        return attrs.evolve(setup, experiment=digest(setup.experiment, *aims))

    def _set_up(self, size: int) -> list[Setup]:
        """Plan every arm. If one would get too few steps, all get a smaller plan's batch."""

        def setups_for(size: Size) -> list[Setup]:
            own = self.pool.map(lambda arm: self._ask(arm, Arm.setup, size), self.arms)
            return self._matched([*map(self._with_aims, own)])

        if self.ladder:
            return setups_for(self.ladder[size])
        flops = self.lengths.get(size, 2**size)
        setups = setups_for(Size(flops, 2**size // self.stretches.get(size, 1)))
        while size not in self.stretches and fewest_steps(setups) < FEWEST_STEPS <= setups[0].steps:
            longer = setups_for(Size(2**size, setups[0].size.planned // 2))
            if longer[0].steps < _REAL_GAIN * setups[0].steps:  # The spec fixes the batch.
                break
            setups = longer
        return setups

    def _matched(self, setups: list[Setup]) -> list[Setup]:
        """Change each arm's steps from those for its FLOPs to those for what the trial matches."""
        baseline = setups[0]
        if self.match.name == "flops":
            for arm, setup in zip(self.arms, setups, strict=True):
                if setup.uncounted:
                    raise lmloom.LmloomError(f"{arm.name}: {setup.uncounted} {OTHER_MATCHES}")
            return setups
        if self.match.is_timed and baseline.steps >= self.fewest_steps:
            self._survey(setups)
            spent = [self.pilots[setup.experiment].scaled(setup.steps).seconds for setup in setups]
        else:
            spent = [setup.tokens for setup in setups]
        pairs = zip(setups, spent, strict=True)
        return [setup.with_steps(setup.steps * spent[0] / own) for setup, own in pairs]

    def survey(self, size: int) -> None:
        """Find out what a run of each arm costs at that size."""
        self._survey(self.at(size))

    def _survey(self, setups: Sequence[Setup]) -> None:
        new = [i for i, setup in enumerate(setups) if setup.experiment not in self.pilots]
        self.pool.map(lambda index: self._pilot(setups[index], index), new)
        if new and 0 not in new and self.match.is_timed:
            # The machine may be busier or quieter than when the baseline was timed.
            now, _ = self.pool.call(self.arms[0].pilot, setups[0])
            change = now.seconds / self.pilots[setups[0].experiment].scaled(now.steps).seconds
            for experiment in {setups[index].experiment for index in new}:
                pilot = self.pilots[experiment]
                self.pilots[experiment] = attrs.evolve(pilot, seconds=pilot.seconds / change)

    def _pilot(self, setup: Setup, index: int) -> tuple[Mapping[str, str], Run]:
        """Make an arm's pilot run, and return the faults of its model and its record."""
        arm = self.arms[index]
        try:
            (outcome, record), start_up = self._once(self.pool.timed, Arm.pilot, arm, setup)
        except lmloom.LmloomError as error:
            raise lmloom.LmloomError(f"{arm.name}: {error}") from None
        self.pilots.setdefault(
            setup.experiment, attrs.evolve(outcome, wall=outcome.wall + start_up)
        )
        return outcome.faults, run_of(Path(arm.name), dict(record))


def _callbacks_of(checked: Settings) -> str | None:
    code = [own for name, own in checked["code"].items() if name.startswith("callback")]
    callbacks = checked["spec"].get("callback")
    return str([*callbacks, *code]) if callbacks else None


def fewest_steps(setups: Sequence[Setup]) -> int:
    return min(setup.steps for setup in setups)


def _common_metric(runs: Sequence[Run], asked: str | None) -> Metric:
    """The metric of `compare`, or bits per byte if possible, as the vocabulary grows with size."""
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
