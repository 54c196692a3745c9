"""What a law is, and how it objects."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor


class Violation(Exception):
    """Its message is the counter-example."""


class Unchecked(Exception):
    """A law could not be checked to its end here. Its message is the reason."""


@attrs.frozen
class Law:
    """A method of a bench. Its name names the law, and its docstring states it."""

    check: Callable[[Any], None]
    look_at: str
    applies: Callable[[Any], bool]

    @classmethod
    def of(cls, check: Callable[[], None], look_at: str) -> "Law":
        """One of a part's `law_checks`."""

        @functools.wraps(check)
        def checked(bench: object) -> None:
            try:
                check()
            except AssertionError as objection:
                raise Violation(str(objection)) from None
            except ModuleNotFoundError as missing:
                raise Unchecked(f"It needs the package {missing.name}.") from None

        return cls(checked, look_at, lambda bench: True)

    @property
    def name(self) -> str:
        return self.check.__name__.replace("_", "-")

    @property
    def statement(self) -> str:
        return " ".join((inspect.getdoc(self.check) or "").split())


def law(
    look_at: str, *, applies: Callable[[Any], bool] = lambda bench: True
) -> Callable[[Callable[[Any], None]], Law]:
    return lambda check: Law(check, look_at, applies)


def require(condition: object, counter_example: str) -> None:
    if not condition:
        raise Violation(counter_example)


def require_same(story: str, expected: Tensor, found: Tensor, tolerance: float = 1e-4) -> None:
    """Equal but for rounding, which grows with the size of the values."""
    shapes = list(expected.shape), list(found.shape)
    require(shapes[0] == shapes[1], f"{story}: the shape is {shapes[1]}, not {shapes[0]}")
    expected, found = expected.detach().double(), found.detach().double()
    size = max([1.0, *expected.nan_to_num(0, 0, 0).abs().flatten().sort().values[-1:].tolist()])
    for index in (~torch.isclose(found, expected, 0, tolerance * size)).nonzero()[:1].tolist():
        place = f" at {index}" if index else ""
        values = f"{found[tuple(index)]:.6g}, not {expected[tuple(index)]:.6g}"
        raise Violation(f"{story}: the value{place} is {values}")


def listed(values: Tensor, most: int = 6) -> str:
    """The first few values, for a counter-example."""
    shown = [f"{value:.4g}" for value in values.flatten()[:most].tolist()]
    return f"[{', '.join(shown + ['...'] * (values.numel() > most))}]"
