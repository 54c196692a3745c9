"""The laws that every part must keep, which lmloom-devkit checks, and tools for tests of your own.

In a plugin's tests, one line makes a pytest case of each law for each of its parts:

    test_laws = lmloom.testing.law_tests("my-plugin")
"""

import contextlib
import json
import textwrap
import tomllib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, cast

import attrs

from lmloom._api.model import Model
from lmloom._api.parts import devkit
from lmloom._config import serialize
from lmloom._config.resolve import RawSpec
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.network import Network
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.part import Part
from lmloom._interfaces.regularizer import Report, collecting
from lmloom._interfaces.spec import parts_of
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._model.snapshot import Snapshot, restoring_modes
from lmloom._runtime.devices import RNG_LOCK, seeded
from lmloom._toml import Layer, Origins
from lmloom._training.acceleration import training_passes
from lmloom._training.step import Step

__all__ = [
    "Outcome",
    "check_causality",
    "check_laws",
    "figure_faults",
    "law_outcomes",
    "law_tests",
    "reloaded",
    "repeatable",
    "reports",
    "training",
]

Subject = str | Part | type[Part]


@attrs.frozen(kw_only=True)
class Outcome:
    """`detail` is the counter-example of a failure, or the reason for an exemption."""

    part: str
    law: str
    state: Literal["passed", "exempt", "failed"]
    detail: str = ""
    statement: str
    look_at: str

    def __str__(self) -> str:
        if self.state != "failed":
            return f'{self.part}, law "{self.law}": {self.state}. {self.detail}'.rstrip()
        body = f"{self.statement}\nCounter-example: {self.detail}\nLook at: {self.look_at}."
        return f'{self.part} breaks the law "{self.law}"\n{textwrap.indent(body, "  ")}'


def check_laws(subject: Subject) -> None:
    """Raise `AssertionError` if a plugin, given by name, or a part, or its class, breaks a law."""
    devkit("laws").check(subject)


def law_outcomes(subject: Subject) -> Iterator[Outcome]:
    """The outcome of each law, as it is checked."""
    return cast(Iterator[Outcome], devkit("laws").outcomes(subject))


def law_tests(*subjects: Subject) -> Callable[..., None]:
    """A pytest function with a case for each law of each part. An exemption is a skip."""
    return cast(Callable[..., None], devkit("laws").tests(*subjects))


def check_causality(model: Network) -> None:
    """Raise `AssertionError` if an assembled model, unless it is bidirectional, sees the future."""
    devkit("laws").check_causality(model)


def figure_faults(model: Model) -> dict[str, str]:
    """What could make a trained model's validation figures false, each with a counter-example.

    The keys are the laws "causal", "simplex" and "round-trip", and the names of any figures that
    differ from what the model's own probabilities give. A sound model has none.
    """
    return dict(devkit("laws").figure_faults(model))


def reports() -> AbstractContextManager[list[Report]]:
    """Collects the `name`, `value` and `weight` of each `lmloom.report` in a block."""
    return collecting()


@contextlib.contextmanager
def repeatable(model: Network) -> Iterator[None]:
    """Run a block on the same random numbers each time, and then undo what its passes did.

    The model gets back its modes, buffers and attributes. Its weights are not restored.
    """
    snapshot = Snapshot(model)
    try:
        with RNG_LOCK, seeded(0, model.device), restoring_modes(model):
            yield
    finally:
        snapshot.restore()


@contextlib.contextmanager
def training(model: Model) -> Iterator[Callable[[Batch], None]]:
    """Give a function that trains on one batch, with the optimizer and `[train]` of the spec.

    When the block ends, the model holds the weights that the optimizer wants kept.
    """
    replica = Replica(model)
    step = Step(replica)

    def take(batch: Batch) -> None:
        for prepared in model.spec.objective.prepare(model, batch.to(model.device), 0.5):
            step.update(prepared)

    with training_passes(replica, steps=1):
        yield take
    with step.evaluating():
        kept = {weight: weight.data.clone() for weight in model.parameters()}
    for weight, values in kept.items():
        weight.data.copy_(values)


def reloaded(part: Part, *, fitted: Tokenizer | None = None) -> Any:
    """Write a part's options as a spec file has them, and read them back.

    A tokenizer also gets what `fitted` has learned, in the way that a run stores it.
    """
    serialize.refuse_if_unwritable(part)
    table = tomllib.loads(serialize.as_toml({"part": serialize.as_table(part)}))
    classes = {(p.kind, serialize.as_table(p)["type"]): type(p) for _, p in parts_of(part)}
    raw = RawSpec(Origins([Layer("its spec", table)]), lambda kind, name: classes[kind, name])
    back = raw.read(type(part), "part")
    if fitted is None:
        return back
    learned = json.loads(json.dumps(serialize.learned_state(fitted)))
    return serialize.with_learned_state(back, learned)
