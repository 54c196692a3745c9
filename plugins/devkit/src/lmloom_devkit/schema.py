"""A JSON Schema of specs, from the same classes that check them."""

import inspect
import types
import warnings
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import attrs

import lmloom

Schema = dict[str, Any]

_STRING = {"type": "string"}
_PLAIN: dict[Any, Schema] = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: _STRING,
    Path: _STRING,
    lmloom.ModelName: _STRING,
    lmloom.Files: {"anyOf": [_STRING, {"type": "array", "items": _STRING}]},
}
_BOUNDS = {
    "at_least": "minimum",
    "above": "exclusiveMinimum",
    "at_most": "maximum",
    "below": "exclusiveMaximum",
}


class SchemaWriter(lmloom.Part):
    """Does the work of `lmloom.schema`. No key is required, as a preset may supply any."""

    kind = "devkit"

    def spec(self) -> Schema:
        self.kinds: dict[str, Schema] = {}
        schema = self._table(lmloom.Spec)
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
            for part in (part for part in lmloom.list_parts() if part["kind"] == kind):
                names = [part["name"], f"{part['plugin']}:{part['name']}"]
                try:
                    table = self._table(lmloom.get(kind, names[1]))
                except lmloom.LmloomError as error:
                    warnings.warn(str(error), stacklevel=1)
                    continue
                table["properties"]["type"] = {"enum": names, "description": part["summary"]}
                choices += [table["properties"]["type"], table]
            self.kinds[kind] = {"anyOf": choices} if choices else {"not": {}}
        return {"$ref": f"#/definitions/{kind}"}

    def _table(self, cls: type) -> Schema:
        schema: Schema = _closed({}) | {"description": inspect.cleandoc(cls.__doc__ or "")}
        for field in attrs.fields(attrs.resolve_types(cls)) if attrs.has(cls) else ():
            applies = "if" not in field.metadata or getattr(cls, field.metadata["if"])
            if "inline" in field.metadata:  # The keys of that part stand in this table.
                schema["additionalProperties"] = True
            elif applies and field.init and "learned" not in field.metadata:
                schema["properties"][field.alias.removesuffix("_")] = self._option(field)
        return schema

    def _option(self, field: "attrs.Attribute[Any]") -> Schema:
        schema = self._value(field.type, field.validator)
        if "help" in field.metadata:
            schema = schema | {"description": field.metadata["help"]}
        if isinstance(field.default, bool | int | float | str | tuple):
            schema = schema | {"default": lmloom.as_table(field.default)}
        return schema

    def _value(self, annotation: Any, validator: object) -> Schema:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin in (Union, types.UnionType):
            arms = [self._value(arm, validator) for arm in arguments if arm is not types.NoneType]
            return {"anyOf": arms} if len(arms) > 1 else arms[0]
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
        if isinstance(annotation, type) and issubclass(annotation, lmloom.Part):
            return self._kind(annotation.kind)
        return self._table(annotation) if attrs.has(annotation) else {}


def _closed(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _limits(validator: object) -> Schema:
    bounds = {keyword: getattr(validator, name, None) for name, keyword in _BOUNDS.items()}
    return {keyword: bound for keyword, bound in bounds.items() if bound is not None}
