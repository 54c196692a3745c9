"""Single values. Plain cattrs takes 1.9 for 1 and "false" for true, so each hook here is strict."""

import functools
import json
import math
import numbers
import os
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import cattrs

from lmloom._interfaces.part import Bounds
from lmloom._interfaces.source import Files, ModelName

MISMATCH = (TypeError, ValueError)

_NOUNS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Path: "a path",
    Files: "one or more paths",
    ModelName: 'a run folder or "source:name"',
}


def arms(annotation: Any) -> list[Any]:
    """The alternatives of a union, or the one type. None is left out: TOML cannot write it."""
    if get_origin(annotation) in (Union, types.UnionType):
        return [arm for arm in get_args(annotation) if arm is not types.NoneType]
    return [annotation]


def expected(annotation: Any, validator: object = None) -> str:
    """A type in words, such as "a number above 0"."""
    if len(alternatives := arms(annotation)) > 1:
        return " or ".join(expected(arm, validator) for arm in alternatives)
    (annotation,) = alternatives
    if get_origin(annotation) is Literal:
        return "one of " + ", ".join(map(shown, get_args(annotation)))
    if get_origin(annotation) in (tuple, list):
        items = [expected(item, validator) for item in get_args(annotation) if item is not ...]
        return (
            f"a list of {len(items)}, each {items[0]}" if items[1:] else f"a list, each {items[0]}"
        )
    if annotation in (int, float) and isinstance(validator, Bounds):
        return f"{_NOUNS[annotation]}, {validator}"
    if get_origin(annotation) is Callable:
        return "a Python callable"
    if hasattr(annotation, "kind"):
        return f"a part that `lmloom list {annotation.kind}` shows"
    return _NOUNS.get(annotation, "a table")


def shown(value: object) -> str:
    """A value much as TOML spells it, cut short if it is long."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


@functools.cache
def strict_converter(folder: Path) -> cattrs.Converter:
    """Raises one of `MISMATCH` for a value of the wrong type. Paths are relative to `folder`."""
    converter = cattrs.Converter(
        forbid_extra_keys=True,
        detailed_validation=False,
        structure_fallback_factory=lambda _: lambda value, _: value,  # types that only Python has
    )

    def sequence(value: Any, annotation: Any) -> Any:
        items, values = get_args(annotation), _checked(value, list | tuple)
        if get_origin(annotation) is list or items[-1] is ...:
            items = items[:1] * len(values)
        pairs = zip(values, items, strict=True)
        return get_origin(annotation)(converter.structure(*pair) for pair in pairs)

    def union(value: Any, annotation: Any) -> Any:
        if value is None and types.NoneType in get_args(annotation):
            return None
        for arm in arms(annotation):
            try:
                return converter.structure(value, arm)
            except MISMATCH:
                continue
        raise TypeError(value)

    scalars: dict[type, Callable[[Any], Any]] = {
        bool: lambda value: _checked(value, bool),
        int: lambda value: int(_checked(value, numbers.Integral)),
        float: _number,
        str: lambda value: _checked(value, str),
        Path: lambda value: (folder / os.path.expanduser(value)).absolute(),
        Files: lambda value: Files.parse(value, folder),
        ModelName: lambda value: ModelName.parse(value, folder),
    }
    converter.register_structure_hook_func(_is_one_of(tuple, list), sequence)
    converter.register_structure_hook_func(_is_one_of(Union, types.UnionType), union)
    converter.register_structure_hook_func(_is_one_of(Literal), _literal)
    for scalar in scalars:
        converter.register_structure_hook(scalar, lambda value, cls: scalars[cls](value))
    return converter


def _is_one_of(*origins: object) -> Callable[[object], bool]:
    return lambda annotation: get_origin(annotation) in origins


def _checked(value: Any, wanted: Any) -> Any:
    if not isinstance(value, wanted) or isinstance(value, bool) != (wanted is bool):
        raise TypeError(value)
    return value


def _number(value: Any) -> float:
    if not math.isfinite(_checked(value, numbers.Real)):
        raise ValueError(value)
    return float(value)


def _literal(value: Any, annotation: Any) -> Any:
    if not any(type(value) is type(choice) and value == choice for choice in get_args(annotation)):
        raise ValueError(value)
    return value
