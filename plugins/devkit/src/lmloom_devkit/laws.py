"""What a law is, how it objects, and the laws of every part."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

import lmloom


class Violation(AssertionError):
    """A law is broken. The message is the counter-example."""


class Unchecked(Exception):
    """A law could not be checked to its end here. The message is the reason."""


@attrs.frozen
class Law:
    """A method of a bench. The method's name names the law, and its docstring states it."""

    check: Callable[[Any], None]
    look_at: str
    applies: Callable[[Any], bool] | None = None

    @property
    def name(self) -> str:
        return self.check.__name__.replace("_", "-")

    @property
    def statement(self) -> str:
        return " ".join((inspect.getdoc(self.check) or "").split())


def law(look_at: str, applies: Callable[[Any], bool] | None = None) -> Callable[..., Law]:
    """Make a method a law. `applies` is asked about the bench's part."""
    return lambda check: Law(check, look_at, applies)


def require(condition: object, counter_example: str) -> None:
    if not condition:
        raise Violation(counter_example)


def require_same(story: str, expected: Tensor, found: Tensor, tolerance: float = 1e-4) -> None:
    """Require equality but for rounding, which grows with the size of the values."""
    wanted, shape = list(expected.shape), list(found.shape)
    require(shape == wanted, f"{story}: the shape is {shape}, not {wanted}")
    expected, found = expected.detach().double(), found.detach().double()
    size = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    wrong = ~torch.isclose(found, expected, rtol=0, atol=tolerance * max(size, 1))
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        place = f" at {list(index)}" if index else ""
        raise Violation(
            f"{story}: the value{place} is {found[index]:.6g}, not {expected[index]:.6g}"
        )


def listed(values: Tensor) -> str:
    """Show the first few values, for a counter-example."""
    shown = ", ".join(f"{value:.4g}" for value in values.flatten()[:6].tolist())
    return f"[{shown}, ...]" if values.numel() > 6 else f"[{shown}]"


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def options_of(cls: type) -> dict[str, Any]:
    """The attrs fields of the options of a part's class, by the keys that a spec has for them."""
    fields = attrs.fields(attrs.resolve_types(cls)) if attrs.has(cls) else ()
    return {
        field.alias.removesuffix("_"): field
        for field in fields
        if field.init and "learned" not in field.metadata
    }


def parts_in(value: object) -> Iterator[lmloom.Part]:
    """Yield each part of a spec, or a part and all those inside it."""
    if isinstance(value, lmloom.Part):
        yield value
    options = (getattr(value, field.name) for field in options_of(type(value)).values())
    for inner in value if isinstance(value, tuple) else options:
        yield from parts_in(inner)


class Bench:
    """Holds `part` to the laws that are its methods."""

    def __init__(self, part: lmloom.Part) -> None:
        self.part = part

    @classmethod
    def laws(cls) -> list[Law]:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).values())
        return [member for member in members if isinstance(member, Law)]

    def refused(self) -> bool:
        """Whether the part declines its surroundings, as it may with some of its options."""
        return False

    @law("the class's docstring, which `lmloom describe` shows")
    def documented(self) -> None:
        """It says what it is."""
        cls = type(self.part)
        require(inspect.cleandoc(cls.__doc__ or ""), f"{cls.__name__} has no docstring of its own")

    @law("the class, which must be @attrs.frozen, and the annotations and converters of its fields")
    def options(self) -> None:
        """Its options come back the same from a trip through a spec file."""
        back = lmloom.testing.reloaded(self.part)
        for name, field in options_of(type(self.part)).items():
            value, found = getattr(self.part, field.name), getattr(back, field.name)
            same = found == value or (
                isinstance(value, lmloom.Part) and lmloom.as_table(found) == lmloom.as_table(value)
            )
            require(same, f"{name} = {value!r} comes back as {found!r}")
