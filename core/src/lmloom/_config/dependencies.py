"""The other models that a spec names, such as a teacher, and the weights that each name meant."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from lmloom._interfaces.part import options_of
from lmloom._interfaces.source import ModelName
from lmloom._interfaces.spec import Spec
from lmloom._toml.values import arms


def model_names(spec: Spec) -> dict[str, ModelName]:
    """Each under its key, such as "objective.teacher"."""
    names: dict[str, ModelName] = {}
    _map_names(spec, names.setdefault)
    return names


def fingerprints_of(spec: Spec) -> dict[str, str]:
    return {key: name._fingerprint for key, name in model_names(spec).items() if name._fingerprint}


def pinned(spec: Spec, fingerprint: Callable[[str, ModelName], str | None]) -> Spec:
    """The spec in which each name remembers `fingerprint(key, name)`."""

    def pin(key: str, name: ModelName) -> ModelName:
        copy = ModelName(name)
        copy._fingerprint = fingerprint(key, ModelName(name))
        return copy

    changed: Spec = _map_names(spec, pin)
    return changed


def _map_names(
    value: Any, function: Callable[[str, ModelName], ModelName], key: str = "", hint: Any = None
) -> Any:
    """Whatever holds no name comes back as the same object."""
    if isinstance(value, str | os.PathLike) and ModelName in _types(hint):
        return function(key, ModelName.parse(value))
    if isinstance(value, tuple):
        items = [_map_names(each, function, f"{key}[{i}]", hint) for i, each in enumerate(value)]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else tuple(items)
    changes = {}
    for name, field in options_of(type(value)).items():
        old = getattr(value, field.name)
        if (new := _map_names(old, function, f"{key}.{name}".lstrip("."), field.type)) is not old:
            changes[str(field.alias)] = new
    return attrs.evolve(value, **changes) if changes else value


def _types(hint: Any) -> Iterator[Any]:
    for arm in arms(hint):
        yield from (arm, *getattr(arm, "__args__", ()))
