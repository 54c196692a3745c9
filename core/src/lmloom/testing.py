"""The laws that every part must keep, as checks that can be run.

In a plugin's tests, one line makes a pytest case of each law for each of its parts:

    test_laws = lmloom.testing.law_tests("my-plugin")
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from lmloom._api.model import Model
from lmloom._devkit.laws.cases import Case, Outcome, Subject, cases, distinct
from lmloom._devkit.laws.causality import require_causal_model
from lmloom._devkit.laws.figures import faults_of
from lmloom._devkit.laws.law import Violation
from lmloom._interfaces.network import Network
from lmloom._interfaces.regularizer import Report, collecting

__all__ = [
    "Outcome",
    "check_causality",
    "check_laws",
    "figure_faults",
    "law_outcomes",
    "law_tests",
    "reports",
]


def check_laws(subject: Subject) -> None:
    """Raise `AssertionError` if a plugin, given by name, or a part, or its class, breaks a law."""
    if failures := [each for each in law_outcomes(subject) if each.state == "failed"]:
        raise AssertionError("\n\n".join(map(str, distinct(failures))))


def check_causality(model: Network) -> None:
    """Raise `AssertionError` if an assembled model, unless it is bidirectional, sees the future."""
    try:
        require_causal_model(model)
    except Violation as violation:
        raise AssertionError(str(violation)) from None


def figure_faults(model: Model) -> dict[str, str]:
    """What could make a trained model's validation figures false, each with a counter-example.

    The keys are the laws "causal", "simplex" and "round-trip", and the names of any figures that
    differ from what the model's own probabilities give. A sound model has none.
    """
    return faults_of(model)


def law_outcomes(subject: Subject) -> Iterator[Outcome]:
    """The outcome of each law, as it is checked."""
    return (case.run() for case in cases(subject))


def reports() -> AbstractContextManager[list[Report]]:
    """Collects the `name`, `value` and `weight` of each `lmloom.report` in a block."""
    return collecting()


def law_tests(*subjects: Subject) -> Callable[[Case], None]:
    """A pytest function with a case for each law of each part. An exemption is a skip."""
    import pytest

    every = [case for subject in subjects for case in cases(subject)]

    @pytest.mark.parametrize("case", every, ids=lambda case: f"{case.label}-{case.law.name}")
    def test_laws(case: Case) -> None:
        outcome = case.run()
        if outcome.state == "exempt":
            pytest.skip(outcome.detail)
        if outcome.state == "failed":
            pytest.fail(str(outcome), pytrace=False)

    return test_laws
