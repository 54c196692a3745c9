"""The forms in which a part is checked: with other choices, and inside the parts that take it."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, get_args, get_origin

import attrs

from lmloom._errors import LmloomError
from lmloom._interfaces.part import Part, options_of
from lmloom._registry.discovery import catalog
from lmloom._toml import arms

Place = tuple[type, Callable[[Part], Part]]
"""The interface that an option asks for, and a function that builds the host round a part."""


def variations(part: Part, only: Collection[Any] | None = None) -> Iterator[tuple[str, Part]]:
    """The part with one flag or one choice changed, wherever that is allowed.

    `only` has the names of the options to change, and pairs of a name and a value to try.
    """
    fields = options_of(type(part))
    names = [name for name in fields if only is None or name in only]
    changes = [(name, value) for name in names for value in _choices(fields[name].type)]
    changes += [pair for pair in only or () if isinstance(pair, tuple) and pair[0] in fields]
    for name, value in changes:
        if value != getattr(part, fields[name].name):
            with contextlib.suppress(ValueError, LmloomError):
                yield f" {name}={str(value).lower()}", _with(part, fields[name], value)


def hosts_of(kind: str, kinds_with_laws: Collection[str]) -> Iterator[Place]:
    """Each place for this kind in a part that has laws, however deep."""
    for entry in catalog().entries if kind not in kinds_with_laws else ():
        if entry.kind in kinds_with_laws:
            with contextlib.suppress(Exception):  # Another's fault is not this plugin's.
                yield from _places(next(iter(entry.load().law_examples())), kind)


def _choices(annotation: Any) -> Iterator[object]:
    for arm in arms(annotation):
        if arm is bool or get_origin(arm) is Literal:
            yield from get_args(arm) or (False, True)


def _places(host: Part, kind: str) -> Iterator[Place]:
    for field in options_of(type(host)).values():
        inside: list[tuple[type, Callable[[Part], object]]] = []
        for arm in arms(field.type):
            if getattr(arm, "kind", None) == kind:
                inside = [(arm, lambda part: part)]
            elif get_origin(arm) is tuple and getattr(get_args(arm)[0], "kind", None) == kind:
                inside = inside or [(get_args(arm)[0], lambda part: (part,))]
        if not inside and isinstance(inner := getattr(host, field.name), Part):
            inside = [*_places(inner, kind)]
        for interface, wrap in inside:
            yield interface, functools.partial(_around, host, field, wrap)


def _around(host: Part, field: Any, wrap: Callable[[Part], object], part: Part) -> Part:
    return _with(host, field, wrap(part))


def _with(part: Part, field: Any, value: object) -> Part:
    return attrs.evolve(part, **{field.alias: value})  # type: ignore[misc]
