"""A spec as written: a file or a dict, the files that it extends, and overrides on top."""

import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from lmloom._config.swaps import Swaps
from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.part import Part
from lmloom._registry.discovery import catalog
from lmloom._toml.origins import Key, Layer, Origins
from lmloom._toml.parse import DEEPEST, parse_toml

SpecSource = str | os.PathLike[str] | Mapping[str, Any]

_ALTERNATIVES = {"steps": "epochs", "epochs": "steps"}
_PART_TABLES = (
    "data", "tokenizer", "encoder", "head", "projection", "objective", "task", "loader",
    "optimizer", "schedule",
)  # fmt: skip


def read_layers(
    source: SpecSource,
    overrides: Mapping[str, Any] | None = None,
    variant: Mapping[str, Any] | None = None,
) -> Origins:
    main = Layer("the spec", source) if isinstance(source, Mapping) else Layer.read(Path(source))
    layers = [*_with_parents(main), Layer("--set", _nest(overrides or {}))]
    files = {os.path.realpath(layer.label) for layer in layers}
    for layer in _with_parents(Layer("--vary", _nest(variant or {}))):
        if os.path.realpath(layer.label) not in files:  # A variant's file may extend the spec.
            layers.append(attrs.evolve(layer, role="variant"))
    return Origins(layers, main)


def _with_parents(layer: Layer) -> list[Layer]:
    layers, seen = [layer], set()
    while (parent := layers[0].table.get("extends")) is not None:
        if not isinstance(parent, str | os.PathLike) or "\0" in str(parent):
            raise SpecError(layers[0].label, ["extends: expected the path of one spec"])
        path = layers[0].folder / os.path.expanduser(parent)
        if os.path.realpath(path) in seen:
            raise SpecError(layers[0].label, [f"extends: {path} ends up extending itself"])
        seen.add(os.path.realpath(path))
        layers.insert(0, Layer.read(path))
    return layers


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """Read each "key=value". The value is TOML where it can be, and otherwise a string."""
    overrides = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise LmloomError(f'--set takes key=value, such as train.steps=500, not "{setting}"')
        try:
            overrides[key.strip()] = parse_toml(f"value = {value}")["value"]
        except ValueError:
            bare_fraction = re.fullmatch(r"\.\d+", value)
            overrides[key.strip()] = float(value) if bare_fraction else value.strip()
    return overrides


def with_settings(flags: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """What a command's flags stand for, and its `--set`. They may not disagree."""
    for key, value in flags.items():
        if settings.get(key, value) != value:
            raise LmloomError(
                f"{key} is given by its own flag and by --set. Leave one of them out."
            )
    return {**flags, **settings}


def without_length(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Mapping[str, Any]:
    """A budget takes the place of the steps or epochs of a weaker layer."""
    before, after = lower.get("train"), upper.get("train")
    if not (isinstance(before, Mapping) and isinstance(after, Mapping) and after.get("budget")):
        return lower
    return {**lower, "train": {k: v for k, v in before.items() if k not in _ALTERNATIVES}}


def combine(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Lay whole specs over each other, the last on top."""
    return functools.reduce(overlay, tables, {})


def overlay(
    lower: Mapping[str, Any], upper: Mapping[str, Any], swaps: Swaps | None = None
) -> dict[str, Any]:
    """One spec over another. A part whose type changes keeps the options that `swaps` allows."""
    merged: dict[str, Any] = _merge(_spelled_out(lower), _spelled_out(upper), swaps)
    merged.pop("extends", None)
    return merged


def _spelled_out(table: Mapping[str, Any]) -> dict[str, Any]:
    """`encoder = "lstm"` is short for a table with that type."""
    return {
        key: {"type": value} if key in _PART_TABLES and isinstance(value, str) else value
        for key, value in table.items()
    }


def _merge(lower: Any, upper: Any, swaps: Swaps | None = None, key: Key = ()) -> Any:
    """Tables merge key by key, unless the type changes. An override may index a list."""
    if isinstance(lower, Part | type):
        lower = {"type": lower}
    nested = isinstance(upper, Mapping | list | tuple) or isinstance(lower, list | tuple)
    if lower is not None and nested and _takes_parts(key):
        if isinstance(lower, str) and isinstance(upper, Mapping):
            lower = {"type": lower}
        elif isinstance(lower, Mapping) and isinstance(upper, list | tuple):
            return [_merge(lower, entry, swaps, (*key, i)) for i, entry in enumerate(upper)]
        elif isinstance(lower, list | tuple) and _are_options(upper):
            upper = dict.fromkeys(range(len(lower)), upper)
        elif isinstance(lower, list | tuple) and not _are_indices(upper) and swaps:
            return swaps.in_place_of_list(key, lower, upper)
    if isinstance(lower, Mapping) and isinstance(upper, str | type):
        kept = swaps.keep(key, lower, {"type": upper}) if swaps else {}
        return {**kept, "type": upper} if kept else upper
    if not isinstance(upper, Mapping):
        return upper
    if isinstance(lower, list | tuple) and _are_indices(upper):
        return list(_merge(dict(enumerate(lower)), upper, swaps, key).values())
    if not isinstance(lower, Mapping) or _borrows(lower, upper):
        return dict(upper)
    if _changes_type(lower, upper):
        lower = swaps.keep(key, lower, upper) if swaps else {}
    kept = {name: value for name, value in lower.items() if _ALTERNATIVES.get(name) not in upper}
    return kept | {k: _merge(lower.get(k), value, swaps, (*key, k)) for k, value in upper.items()}


def _takes_parts(key: Key) -> bool:
    """An option that is named for a kind takes a name, a table, or a list of these.

    A table's options go to the part that is named below it, or to each of a list above or below.
    """
    names = [step for step in key if isinstance(step, str)]
    return len(names) > 1 and any(entry.kind == names[-1] for entry in catalog().entries)


def _are_options(table: Any) -> bool:
    return isinstance(table, Mapping) and all(isinstance(k, str) and k != "type" for k in table)


def _are_indices(table: Any) -> bool:
    return isinstance(table, Mapping) and all(isinstance(index, int) for index in table)


def _changes_type(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> bool:
    """Whether two tables name different parts. "recurrent:lstm" is the same as "lstm"."""
    names = {str(table["type"]).rpartition(":")[2] for table in (lower, upper) if "type" in table}
    return len(names) > 1


def _borrows(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> bool:
    """`from` names a part as `type` does, so either replaces a table that has the other."""
    return ("from" in upper and "type" in lower) or ("type" in upper and "from" in lower)


def _nest(overrides: Mapping[str, Any]) -> dict[Any, Any]:
    """Turn {"regularizer[0].rate": 0.1} into {"regularizer": {0: {"rate": 0.1}}}."""
    tables = []
    for key, value in overrides.items():
        if len(steps := re.findall(r"[^.\[\]]+", key) or [key]) > DEEPEST:
            raise LmloomError(f"{key[:40]}... is nested more than {DEEPEST} deep")
        for step in reversed(steps):
            value = {int(step) if re.fullmatch("[0-9]{1,9}", step) else step: value}
        tables.append(value)
    return functools.reduce(_merge, map(_spelled_out, tables), {})
