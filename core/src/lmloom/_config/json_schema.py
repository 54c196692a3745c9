"""A JSON Schema of specs, from the same classes that check them."""

import inspect
import warnings
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import attrs

from lmloom._config.serialize import as_table
from lmloom._errors import LmloomError
from lmloom._interfaces.part import Bounds, Part, inline_of, options_of
from lmloom._interfaces.source import Files, ModelName
from lmloom._interfaces.spec import Spec
from lmloom._registry.catalog import Catalog
from lmloom._toml import arms

Schema = dict[str, Any]

_STRING = {"type": "string"}
_PLAIN: dict[Any, Schema] = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: _STRING,
    Path: _STRING,
    ModelName: _STRING,
    Files: {"anyOf": [_STRING, {"type": "array", "items": _STRING}]},
}
_BOUNDS = {
    "at_least": "minimum",
    "above": "exclusiveMinimum",
    "at_most": "maximum",
    "below": "exclusiveMaximum",
}


@attrs.define
class SchemaWriter:
    """No key is required, because a preset or an extended file may supply any."""

    catalog: Catalog
    kinds: dict[str, Schema] = attrs.Factory(dict)

    def spec(self) -> Schema:
        schema = self._table(Spec)
        keys = schema["properties"]
        keys["preset"] = self._kind("preset")
        keys["extends"] = _STRING | {"description": "A spec to inherit from."}
        borrowed = _STRING | {"description": "A model whose tokenizer to borrow."}
        keys["tokenizer"] = {"anyOf": [keys["tokenizer"], _closed({"from": borrowed})]}
        heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "lmloom spec"}
        return heading | schema | {"definitions": self.kinds}

    def _kind(self, kind: str) -> Schema:
        """A part is its name alone, or a table of its options with or without its `type`."""
        if kind not in self.kinds:
            self.kinds[kind] = {}  # An option may be of its own part's kind.
            choices = []
            for entry in self.catalog.kinds.get(kind, ()):
                try:
                    table = self._table(entry.load())
                except LmloomError as error:
                    warnings.warn(str(error), stacklevel=1)
                    continue
                names = [entry.name, f"{entry.plugin.name}:{entry.name}"]
                table["properties"]["type"] = {"enum": names, "description": entry.summary}
                choices += [table["properties"]["type"], table]
            self.kinds[kind] = {"anyOf": choices} if choices else {"not": {}}
        return {"$ref": f"#/definitions/{kind}"}

    def _table(self, cls: type) -> Schema:
        options = {name: self._option(field) for name, field in options_of(cls).items()}
        schema = _closed(options) | {"description": inspect.cleandoc(cls.__doc__ or "")}
        if inline := inline_of(cls):  # The keys of that part stand in this table.
            del options[inline]
            schema["additionalProperties"] = True
        return schema

    def _option(self, field: "attrs.Attribute[Any]") -> Schema:
        schema = self._value(field.type, field.validator)
        if "help" in field.metadata:
            schema = schema | {"description": field.metadata["help"]}
        if isinstance(field.default, bool | int | float | str | tuple):
            schema = schema | {"default": as_table(field.default)}
        return schema

    def _value(self, annotation: Any, validator: object) -> Schema:
        annotation, *others = alternatives = arms(annotation)
        origin, arguments = get_origin(annotation), get_args(annotation)
        if others:
            return {"anyOf": [self._value(arm, validator) for arm in alternatives]}
        if origin is Literal:
            return {"enum": list(arguments)}
        if origin in (tuple, list):
            items = [self._value(item, validator) for item in arguments if item is not ...]
            if origin is tuple and ... not in arguments:
                size = len(items)
                return {"type": "array", "items": items, "minItems": size, "maxItems": size}
            array = {"type": "array", "items": items[0]}
            return {"anyOf": [array, items[0]]} if "$ref" in items[0] else array
        if annotation in (int, float):
            return _PLAIN[annotation] | _limits(validator)
        if annotation in _PLAIN:
            return _PLAIN[annotation]
        if isinstance(annotation, type) and issubclass(annotation, Part):
            return self._kind(annotation.kind)
        return self._table(annotation) if attrs.has(annotation) else {}


def _closed(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _limits(validator: object) -> Schema:
    bounds = attrs.asdict(validator) if isinstance(validator, Bounds) else {}
    return {_BOUNDS[name]: bound for name, bound in bounds.items() if bound is not None}
