"""The laws that every part must keep, as checks that can be run.

In a plugin's tests, one line makes a pytest case of each law for each of its parts:

    test_laws = lmloom.testing.law_tests("my-plugin")
"""

from collections.abc import Callable, Iterator

from lmloom._laws.cases import Case, Outcome, Subject, cases

__all__ = ["Outcome", "check_laws", "law_tests"]


def check_laws(subject: Subject) -> Iterator[Outcome]:
    """Check the parts of a plugin, given by name, or one part, given as a class or an object."""
    return (case.run() for case in cases(subject))


def law_tests(*subjects: Subject) -> Callable[[Case], None]:
    """A pytest function with a case for each outcome of `check_laws`. An exemption is a skip."""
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
