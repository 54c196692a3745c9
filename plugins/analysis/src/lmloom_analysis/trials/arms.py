"""The baseline and the candidates, and what a worker does with one of them."""

import hashlib
import math
import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import lmloom
from lmloom_analysis.settings import Settings, SpecSource, shown
from lmloom_analysis.trials.tuning import RATE, Values

Candidate = str | os.PathLike[str] | Settings

TUNING, MEASURING = 1, 2  # the halves of the validation data

_PILOT_STEPS, _PILOT_RATE = 20, 1e-3  # The rate is a share of the arm's own, so as not to diverge.
_SAVE_EVERY = 1000


@attrs.frozen
class Size:
    """An arm as it is planned for some FLOPs. `spec` has all of its settings.

    Its shape and batch are those for `stretch` times fewer FLOPs.
    """

    flops: int
    stretch: int
    experiment: str
    steps: int
    parameters: int
    tokens: int
    passes: float
    spec: dict[str, Any]

    def setting(self, key: str) -> Any:
        value: Any = self.spec
        for step in re.findall(r"[^.\[\]]+", key):
            if isinstance(value, list):
                value = {str(index): each for index, each in enumerate(value)}
            value = value.get(step) if isinstance(value, dict) else None
        return value


@attrs.frozen
class Outcome:
    """`seconds` are those of the steps, and `wall` of the whole run. One that diverged has no
    `figures`."""

    figures: dict[str, float | None]
    flops: float
    tokens: float
    seconds: float
    wall: float


@attrs.frozen
class Arm:
    """The baseline has no `variant`."""

    name: str
    spec: SpecSource
    overrides: Settings
    variant: Settings

    def check(self) -> dict[str, Any]:
        """As it stands, with no budget."""
        try:
            overrides = {**self.overrides, "train.budget": None, "train.steps": 1}
            return lmloom.check(self.spec, overrides=overrides, variant=self.variant)
        except lmloom.SpecError as error:
            problems = [problem.replace("(--vary)", "(--try)") for problem in error.problems]
            raise lmloom.SpecError(self.name if self.variant else error.source, problems) from None

    def size(self, flops: int, stretch: int) -> Size:
        overrides = self._on_budget(flops // stretch)
        found = lmloom.check(self.spec, overrides=overrides, variant=self.variant)
        if not (plan := found.get("plan")):
            raise lmloom.LmloomError(f"{self.name} sets the length of a run, which a trial plans")
        steps = max(round(plan["steps"] * flops / plan["flops"]), 1)
        return Size(
            flops=flops,
            stretch=stretch,
            experiment=digest(found["experiment"], steps),
            steps=steps,
            parameters=found["parameters"],
            tokens=round(plan["tokens"] * steps / plan["steps"]),
            passes=plan["epochs"] * steps / plan["steps"],
            spec=found["spec"] | {"train": found["spec"]["train"] | {"steps": steps}},
        )

    def pilot(self, size: Size) -> tuple[Outcome, dict[str, Any]]:
        """A few steps. They show what a whole run would cost, and give a record of its kind."""
        self.size(size.flops, size.stretch)  # What a worker does only once is not to be timed.
        changes: dict[str, Any] = {"train.steps": _PILOT_STEPS, "callback": []}
        changes |= {RATE: rate * _PILOT_RATE} if (rate := size.setting(RATE)) else {}
        with tempfile.TemporaryDirectory() as folder:
            start, model = time.perf_counter(), self._train(size, changes, TUNING, Path(folder))
            spent, record = _outcome(model, start), lmloom.read_run(folder)
        try:
            lmloom.testing.check_causality(model)
        except AssertionError as leak:
            raise lmloom.LmloomError(f"it sees the future, and would win: {leak}") from None
        halfway = next(row for row in model.history if row["step"] == _PILOT_STEPS // 2)
        pace = 2 * (spent.seconds - halfway["seconds"]) / _PILOT_STEPS
        wall = spent.wall + pace * (size.steps - _PILOT_STEPS)
        return Outcome({}, size.flops, size.tokens, pace * size.steps, wall), record

    def run(self, size: Size, values: Values, seed: int, half: int, folder: Path) -> Outcome:
        import torch

        start = time.perf_counter()
        try:
            return _outcome(self._train(size, {**values, "seed": seed}, half, folder), start)
        except (lmloom.Diverged, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            # An optimizer that decomposes its matrices is the first to meet a NaN.
            return Outcome({}, size.flops, size.tokens, 0, time.perf_counter() - start)

    def test(self, size: Size, values: Values, seed: int, folder: Path) -> dict[str, Any]:
        """To resume a finished run opens it, with any classes that only the spec knows."""
        model = self._train(size, {**values, "seed": seed}, MEASURING, folder)
        return model.evaluate(split="test")

    def is_share(self, key: str) -> bool:
        """Whether the setting must stay below 1."""
        try:
            attrs.evolve(self, variant={**self.variant, key: 1.5}).check()
        except lmloom.SpecError:
            return True
        return False

    def _on_budget(self, flops: int) -> dict[str, Any]:
        return {**self.overrides, "train.budget": f"{flops} FLOPs", "train.steps": None}

    def _train(self, size: Size, changes: Settings, half: int, folder: Path) -> lmloom.Model:
        """It validates once, so its best weights are its last."""
        fixed = {"train.steps": size.steps, "train.eval_every": size.steps}
        fixed |= {"train.save_every": _SAVE_EVERY, "data.validation_half": half}
        overrides = self._on_budget(size.flops // size.stretch)
        variant = {**self.variant, **fixed, **changes}
        return lmloom.train(
            self.spec, folder, overrides=overrides, variant=variant, resume=True, progress=False
        )


def digest(*values: object) -> str:
    return hashlib.sha256(" ".join(map(str, values)).encode()).hexdigest()[:12]


def _outcome(model: lmloom.Model, start: float) -> Outcome:
    summary, last = model.summary, [row for row in model.history if "loss" in row][-1]
    figures = {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in summary["validation"].items()
        if isinstance(value, float | None)
    }
    wall = time.perf_counter() - start
    return Outcome(figures, summary["flops"], summary["tokens"], last["seconds"], wall)


def named(candidates: Sequence[Candidate] | Mapping[str, Candidate]) -> dict[str, Settings]:
    """Each as a variant, under its name. A string is "key=value" or a file, as `--try` has it."""
    if isinstance(candidates, str | os.PathLike) or not candidates:
        raise lmloom.LmloomError("a trial needs a list of candidates, such as ['optimizer=adamw']")
    if isinstance(candidates, Mapping):
        return {str(name): _variant(each) for name, each in candidates.items()}
    found: dict[str, Settings] = {}
    for candidate in candidates:
        if (variant := _variant(candidate)) not in found.values():
            name = str(candidate) if isinstance(candidate, str) else _spelled(variant)
            if not isinstance(candidate, Mapping) and "extends" in variant:
                name = min(Path(candidate).stem, str(candidate), key=found.__contains__)
            found[name] = variant
    return found


def _spelled(variant: Settings) -> str:
    return ", ".join(f"{key}={shown(lmloom.as_table(each))}" for key, each in variant.items())


def _variant(candidate: Candidate) -> Settings:
    if isinstance(candidate, Mapping):
        return candidate
    if not isinstance(candidate, str | os.PathLike):
        raise lmloom.LmloomError(
            f"a candidate is a dict of overrides, 'key=value' or a file, not {candidate!r}"
        )
    if os.path.isfile(path := os.path.expanduser(candidate)):
        return {"extends": os.path.abspath(path)}
    if isinstance(candidate, str) and re.match(r"\s*[\w.\[\]-]+\s*=", candidate):
        return lmloom.cli.parse_overrides([candidate])
    raise lmloom.LmloomError(
        f'--try takes key=value, such as optimizer=adamw, or a file, and there is no "{candidate}"'
    )
