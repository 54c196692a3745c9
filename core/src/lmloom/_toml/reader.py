"""Tables to attrs instances. A table with a `type` becomes the part of that name."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

import attrs

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.part import Bounds, Part, inline_of, options_of, values_of
from lmloom._interfaces.source import Files
from lmloom._toml.origins import Key, Origins
from lmloom._toml.values import MISMATCH, arms, expected, shown, strict_converter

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
            return {name: self.read(item, each, (*key, name)) for name, each in value.items()}
        try:
            return strict_converter(self.origins.of(key).folder).structure(value, annotation)
        except MISMATCH:
            return self.fail(key, f"expected {expected(annotation, validator)}, got {shown(value)}")

    def fail(self, key: Key, problem: str) -> Any:
        self.problems.append(f"{self.origins.place(key)}: {problem}")
        return FAILED

    def _tables(self, annotation: Any, value: Any, key: Key) -> tuple[Any, ...]:
        if isinstance(value, Mapping) and any(isinstance(index, int) for index in value):
            return self.fail((*key, next(iter(value))), "the list has no such entry")  # type: ignore[no-any-return]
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

    def _part(self, interface: type, table: Mapping[Any, Any], key: Key) -> Any:
        """From Python, `type` may be a class, or a part whose options the other keys change."""
        options = dict(table)
        if (named := options.pop("type", None)) is None:
            return self.fail(key, f"needs a type, to name {expected(interface)}")
        if isinstance(named, str) and self.find_part:
            try:
                named = self.find_part(interface.kind, named)  # type: ignore[attr-defined]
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

    def _implements(self, cls: type, interface: type, key: Key) -> bool:
        """A part names its kind, so that it need not import the plugin which made that kind up."""
        kind = getattr(interface, "kind", None)
        if getattr(cls, "kind", None) != kind:
            self.fail(key, f'{cls.__name__} is not a part of kind "{kind}"')
        elif missing := _unimplemented(cls, interface):
            self.fail(key, f"{cls.__name__} does not implement {', '.join(sorted(missing))}")
        else:
            return True
        return False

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


def _unimplemented(cls: Any, interface: Any) -> set[str]:
    absent = {name for name in interface.__abstractmethods__ if not hasattr(cls, name)}
    return absent | set(cls.__abstractmethods__)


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
