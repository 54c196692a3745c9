"""Reads TOML into attrs classes, strictly, and finds every problem in one pass.

A file is parsed into a `Layer`. `Origins` says which layer a value came from, which names it in an
error and anchors it if it is a path. A `TableReader` turns a table into an instance.
"""

from __future__ import annotations

import functools
import json
import math
import numbers
import operator
import os
import re
import tomllib
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, Union, get_args, get_origin

import attrs
import cattrs

from lmloom._errors import LmloomError, SpecError, suggest
from lmloom._interfaces.part import Bounds, Key, Part, inline_of, options_of, values_of
from lmloom._interfaces.source import Files, ModelName

# Parsing, within limits that no real spec comes near


LARGEST, DEEPEST = 2**22, 32  # characters, and levels

# tomllib takes time and memory quadratic in the steps of one key.
_LONG_KEY = re.compile(
    rf"""^[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{DEEPEST}}}""",
    re.MULTILINE,
)
_SLIPS = {
    "[“”‘’]": "Use straight quotes.",
    "\xa0": "It has a no-break space.",
    r"\\": "Write paths with /, or in single quotes.",
    r"= *(\d+,\d|\.\d)": "A fraction is written 0.1.",
    r"= *(True|False)": "Write true or false.",
    r"= *[^\W\d]": "Put a word in quotes.",
}
_TOO_DEEP = f"it is nested more than {DEEPEST} deep"


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, or raise a ValueError that explains the mistake."""
    if len(text) > LARGEST:
        raise ValueError(f"it is longer than {LARGEST:,} characters")
    if _LONG_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(_explained(str(error), text)) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _refuse_if_deep(table, DEEPEST)
    return table


def _explained(message: str, text: str) -> str:
    """Add the line at fault to a message, and the usual slip that the line shows."""
    if not (place := re.search(r"at line (\d+)", message)):
        return message
    line = text.split("\n")[int(place[1]) - 1].strip()[:100]
    hint = next((hint for slip, hint in _SLIPS.items() if re.search(slip, line)), "")
    return f"{message}\n  {''.join(filter(str.isprintable, line))}\n{hint}".rstrip()


def _refuse_if_deep(value: object, room: int) -> None:
    if room < 0:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            _refuse_if_deep(item, room - 1)


# Where each value came from


@attrs.frozen
class Layer:
    """The values that one file, dict, preset or command line contributes.

    `role` tells what a user wrote from what lmloom supplies, and from the changes of a variant.
    """

    label: str
    table: Mapping[Any, Any]
    folder: Path = Path()
    role: Literal["user", "supplied", "variant"] = attrs.field(default="user", kw_only=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open(encoding="utf-8-sig") as file:
                return cls(str(path), parse_toml(file.read(LARGEST + 1)), path.parent)
        except OSError as error:
            raise LmloomError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeError:
            raise LmloomError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except ValueError as error:
            raise LmloomError(f"{path} is not valid TOML: {error}") from None

    def at(self, key: Key) -> Any:
        return functools.reduce(operator.getitem, key, self.table)

    def depth(self, key: Key) -> int:
        """How many steps of `key` this layer can follow.

        A name stands for a table with that type, and a lone part for a list of one.
        """
        value: Any = self.table
        for depth, step in enumerate(key):
            is_name = isinstance(value, str | type)
            is_part = is_name or (isinstance(value, Mapping) and "type" in value)
            if isinstance(value, list | tuple):
                value = dict(enumerate(value))
            elif (step == "type" and is_name) or (step == 0 and is_part):
                value = {step: value}
            if not isinstance(value, Mapping) or step not in value:
                return depth
            value = value[step]
        return len(key)


@attrs.frozen
class Origins:
    """Layers from the weakest to the strongest, and the one that an error's heading names."""

    layers: Sequence[Layer]
    main: Layer = attrs.field(default=attrs.Factory(lambda self: self.layers[-1], takes_self=True))

    def of(self, key: Key) -> Layer:
        return max(reversed(self.layers), key=lambda layer: layer.depth(key))

    def place(self, key: Key) -> str:
        """A key as users write it, and its layer unless that is the main one."""
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in key)[1:]
        layer = self.of(key)
        elsewhere = layer is not self.main and layer.depth(key) == len(key)
        return f"{name} ({layer.label})" if elsewhere else name


# Single values. Plain cattrs takes 1.9 for 1 and "false" for true, so each hook here is strict.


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
def _strict_converter(folder: Path) -> cattrs.Converter:
    """A converter that raises a `MISMATCH` for a wrong type, and reads paths from `folder`."""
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


# Tables. One with a `type` becomes the part of that name.


FAILED: Any = object()


@attrs.define
class TableReader:
    """Reads on past each problem, and leaves them all in `problems`."""

    origins: Origins
    find_part: Callable[[str, str], type[Part]] | None = None
    problems: list[str] = attrs.Factory(list)

    def read(self, annotation: Any, value: Any, key: Key = (), validator: object = None) -> Any:
        """`value` as an instance of `annotation`, or FAILED."""
        inner, *others = arms(annotation)
        if value is None and inner is not annotation and type(None) in get_args(annotation):
            return None
        for arm in filter(_is_list_of_tables, (inner, *others)):
            if not others or isinstance(value, list | tuple):
                return self._tables(get_args(arm)[0], value, key)
        for table in filter(_is_table, (inner, *others)):
            if isinstance(value, Mapping | Part | type) or not _may_be_plain(annotation, value):
                return self._table(table, value, key)
        if get_origin(inner) is dict and isinstance(value, Mapping):
            item = get_args(inner)[1]
            return {name: self.read(item, value[name], (*key, name)) for name in value}
        try:
            return _strict_converter(self.origins.of(key).folder).structure(value, annotation)
        except MISMATCH:
            return self.fail(key, f"expected {expected(annotation, validator)}, got {shown(value)}")

    def fail(self, key: Key, problem: str) -> Any:
        self.problems.append(f"{self.origins.place(key)}: {problem}")
        return FAILED

    def refuse(self) -> None:
        """Raise all the problems so far as one error."""
        if self.problems:
            raise SpecError(self.origins.main.label, self.problems)

    def _tables(self, annotation: Any, value: Any, key: Key) -> Any:
        if isinstance(value, Mapping) and any(isinstance(index, int) for index in value):
            return self.fail((*key, next(iter(value))), "the list has no such entry")
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(self.read(annotation, item, (*key, index)) for index, item in enumerate(items))

    def _table(self, cls: type, value: Any, key: Key) -> Any:
        if issubclass(cls, Part) and isinstance(value, str | type | Part):
            value = {"type": value}
        if isinstance(value, cls) and inline_of(cls):
            return value
        if not isinstance(value, Mapping):
            return self.fail(key, f"expected {expected(cls)}, got {shown(value)}")
        return (self._part if issubclass(cls, Part) else self._instance)(cls, value, key)

    def _part(self, interface: Any, table: Mapping[Any, Any], key: Key) -> Any:
        """From Python, `type` may be a class, or a part whose options the other keys change."""
        options = dict(table)
        if (named := options.pop("type", None)) is None:
            return self.fail(key, f"needs a type, to name {expected(interface)}")
        if isinstance(named, str) and self.find_part:
            try:
                named = self.find_part(interface.kind, named)
            except LmloomError as error:
                return self.fail((*key, "type"), str(error))
        if not isinstance(named, type | Part):
            return self.fail((*key, "type"), f"expected {expected(interface)}")
        cls = named if isinstance(named, type) else type(named)
        if not self._implements(cls, interface, key):
            return FAILED
        if isinstance(named, type):
            return self._instance(cls, options, key)
        if options:
            return self._instance(cls, values_of(named) | options, key)
        return FAILED if self._values(cls, values_of(named), key) is FAILED else named

    def _implements(self, cls: Any, interface: Any, key: Key) -> bool:
        """A part names its kind, so that it need not import the plugin which made that kind up."""
        kind = getattr(interface, "kind", None)
        if getattr(cls, "kind", None) != kind:
            self.fail(key, f'{cls.__name__} is not a part of kind "{kind}"')
            return False
        absent = {name for name in interface.__abstractmethods__ if not hasattr(cls, name)}
        if missing := absent | cls.__abstractmethods__:
            self.fail(key, f"{cls.__name__} does not implement {', '.join(sorted(missing))}")
        return not missing

    def _instance(self, cls: type, table: Mapping[Any, Any], key: Key) -> Any:
        values = self._values(cls, table, key)
        try:
            return FAILED if values is FAILED else cls(**values)
        except (ValueError, LmloomError) as error:
            return self.fail(key, _complaint(error))

    def _values(self, cls: type, table: Mapping[Any, Any], key: Key) -> Any:
        fields, before = options_of(cls), len(self.problems)
        values: dict[Any, Any] = {}
        if inner := inline_of(cls):
            field = fields.pop(inner)
            rest = {name: value for name, value in table.items() if name not in fields}
            values[inner] = self.read(field.type, _typed(rest, field.metadata["inline"]), key)
            table = {name: value for name, value in table.items() if name in fields}
        for name, value in table.items():
            if name in fields:
                values[fields[name].alias] = self._option(fields[name], value, (*key, name))
            else:
                self.fail((*key, name), f"unknown key. {suggest(str(name), fields)}")
        for name, field in fields.items():
            if name not in table and field.default is attrs.NOTHING:
                self.fail((*key, name), f"missing; expected {expected(field.type)}")
        return FAILED if len(self.problems) > before else values

    def _option(self, field: attrs.Attribute[Any], value: Any, key: Key) -> Any:
        named = isinstance(field.default, str) and any(map(_is_table, arms(field.type)))
        if named or isinstance(field.default, Part):
            value = _typed(value, field.default)
        option = self.read(field.type or Any, value, key, field.validator)
        if option is FAILED or field.validator is None:
            return option
        try:
            field.validator(None, field, option)
        except AttributeError:
            pass  # It compares options, so it has to wait for the instance.
        except MISMATCH as error:
            if isinstance(field.validator, Bounds):
                wanted = expected(field.type, field.validator)
                return self.fail(key, f"expected {wanted}, got {shown(value)}")
            return self.fail(key, _complaint(error).removeprefix(f"'{field.name}' "))
        return option


def _is_table(annotation: Any) -> bool:
    part = isinstance(annotation, type) and issubclass(annotation, Part)
    return part or (attrs.has(annotation) and annotation is not Files)


def _is_list_of_tables(annotation: Any) -> bool:
    return get_origin(annotation) is tuple and any(map(_is_table, arms(get_args(annotation)[0])))


def _may_be_plain(annotation: Any, value: Any) -> bool:
    """Whether an alternative that is no table could take it. If not, a string names a part."""
    plain = (arm for arm in arms(annotation) if not (_is_table(arm) or _is_list_of_tables(arm)))
    return any(get_origin(arm) is not Literal or value in get_args(arm) for arm in plain)


def _typed(value: Any, default: object) -> Any:
    """A table with no type, alone or in a list, changes the options of the default part."""
    if isinstance(value, list | tuple):
        return [_typed(item, default) for item in value]
    return {"type": default, **value} if isinstance(value, Mapping) else value


def _complaint(error: Exception) -> str:
    """The message of a validator's error. attrs ends its own with ": value"."""
    return re.sub(r"(must be .*): ", r"\1, got ", str(error.args[0] if error.args else error))
