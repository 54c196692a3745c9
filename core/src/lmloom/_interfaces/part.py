"""A part is a frozen attrs class whose fields are its options."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs

if TYPE_CHECKING:
    from lmloom._interfaces.spec import Spec


Key = tuple[str | int, ...]  # the way to a value, such as ("regularizer", 0, "rate")


class Part(abc.ABC):
    """Anything that a spec names by `type`. Subclass it directly to make a new kind of part."""

    kind: ClassVar[str]

    implies: ClassVar[Mapping[str, Any]] = {}
    """Tables that a spec gets when it names this part. They yield to the user's own alone."""

    carried: ClassVar[Collection[str]] = ()
    """Options that it takes over from the part that it replaces, even from that of `model.from`."""

    def conflicts(self, spec: Spec) -> Iterable[str]:
        """The reasons why this part cannot work with the rest of `spec`. Any one refuses it."""
        return ()

    def figure_directions(self) -> Mapping[str, str]:
        """Whether "lower" or "higher" is better, for the figures that this part adds to `eval`."""
        return {}

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        """The instances to check the laws on, each also with every flag or choice changed."""
        return [cls()]

    def law_spec(self) -> Mapping[str, Any]:
        """Tables of a spec that this part needs around it when its laws are checked."""
        return {}

    def law_checks(self) -> Iterable[Callable[[], None]]:
        """More laws, as for a new kind. A function's name names one, and its docstring states it.

        It objects with an `AssertionError`, and is skipped if it needs a package that is missing.
        """
        return ()

    def law_exemptions(self) -> Mapping[str, str]:
        """The laws that this part cannot keep, by name, each with the reason."""
        return {}


@attrs.frozen
class Bounds:
    """An attrs validator for numbers that can also say what it wants."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __call__(self, instance: object, field: attrs.Attribute[Any], value: object) -> None:
        if isinstance(value, tuple | list):
            for item in value:
                self(instance, field, item)
        elif isinstance(value, int | float) and not (
            (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        ):
            raise ValueError(f"'{field.name}' must be {self}: {value}")

    def __str__(self) -> str:
        given = attrs.asdict(self, filter=lambda _, bound: bound is not None)
        bounds = (f"{name.replace('_', ' ')} {bound:,.10g}" for name, bound in given.items())
        return " and ".join(bounds)


def option(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    """An `attrs.field` with a line of help and, for numbers, bounds.

    `default` is a value, `attrs.NOTHING` for a required option, or a function of the part
    for a default that fits the options declared before it.
    """
    bounds = Bounds(at_least, above, at_most, below)
    computed = callable(default) and not isinstance(default, Part)
    return attrs.field(
        default=attrs.Factory(default, takes_self=True) if computed else default,
        validator=None if bounds == Bounds() else bounds,
        metadata={"help": help},
        kw_only=True,
    )


def option_if(declaration: str, default: Any, help: str) -> Any:
    """A field that is an option only in the subclasses whose attribute `declaration` is true."""
    return attrs.field(default=default, metadata={"help": help, "if": declaration}, kw_only=True)


def learned(default: Any) -> Any:
    """A field that `Tokenizer.fit` fills in. It is saved with the model, and is not an option."""
    return attrs.field(default=default, metadata={"learned": True}, repr=False, kw_only=True)


def inline(default_type: str) -> Any:
    """A field for a part whose keys stand in the same table as those of the other fields.

    The part is of `default_type` unless that table has a `type`.
    """
    return attrs.field(metadata={"inline": default_type}, kw_only=True)


def inline_of(cls: type) -> str | None:
    return next((field.name for field in _fields(cls) if field.metadata.get("inline")), None)


def options_of(cls: type) -> dict[str, attrs.Attribute[Any]]:
    """The fields that a spec may set, with their annotations evaluated. `from_` is "from"."""
    return {
        field.alias.removesuffix("_"): field
        for field in _fields(cls)
        if "learned" not in field.metadata
        and ("if" not in field.metadata or getattr(cls, field.metadata["if"]))
    }


def values_of(part: object) -> dict[str, Any]:
    return {key: getattr(part, field.name) for key, field in options_of(type(part)).items()}


def learned_of(cls: type) -> dict[str, attrs.Attribute[Any]]:
    return {f.alias: f for f in _fields(cls) if f.metadata.get("learned")}


@functools.lru_cache(maxsize=1024)
def _fields(cls: type) -> tuple[Any, ...]:
    if not attrs.has(cls):
        return ()
    return tuple(field for field in attrs.fields(attrs.resolve_types(cls)) if field.init)


class Command(Part):
    """Adds `lmloom NAME`. Implement `run`. The summary that it is registered with lists it."""

    kind = "command"

    @abc.abstractmethod
    def run(self, *args: Any, **kwargs: Any) -> None:
        """Do the work. typer makes the command line and its help from the signature.

        For a command with commands of its own, set `run` to a `typer.Typer` instead.
        """
