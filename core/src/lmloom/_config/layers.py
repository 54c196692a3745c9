"""A spec as written: a file or a dict, the files that it extends, and overrides on top."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from lmloom._config.serialize import as_table
from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.part import Key, Part, options_of, values_of
from lmloom._registry.discovery import catalog
from lmloom._toml import DEEPEST, Layer, Origins, arms, parse_toml, shown

SpecSource = str | os.PathLike[str] | Mapping[str, Any]
Variant = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

_ALTERNATIVES = {"steps": "epochs", "epochs": "steps"}
_PART_TABLES = (
    "data", "tokenizer", "encoder", "head", "projection", "objective", "task", "loader",
    "optimizer", "schedule", "chat_template",
)  # fmt: skip


def read_layers(
    source: SpecSource,
    overrides: Mapping[str, Any] | None = None,
    variant: Variant = None,
) -> Origins:
    main = Layer("the spec", source) if isinstance(source, Mapping) else Layer.read(Path(source))
    layers = [*_with_parents(main), Layer("--set", _nest(overrides or {}))]
    files = {os.path.realpath(layer.label) for layer in layers}
    for changes in [variant] if isinstance(variant, Mapping) else variant or ():
        for layer in _with_parents(Layer("--vary", _nest(changes))):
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


def merge_layers(layers: Iterable[Layer], swaps: Swaps) -> dict[str, Any]:
    """Merge a spec's layers. A budget takes the place of the steps or epochs of a weaker one."""
    table: dict[str, Any] = {}
    for layer in layers:
        before, after = table.get("train"), layer.table.get("train")
        if isinstance(before, Mapping) and isinstance(after, Mapping) and after.get("budget"):
            table["train"] = {key: before[key] for key in before if key not in _ALTERNATIVES}
        table = overlay(table, layer.table, swaps)
    return swaps.settled(table)


def overlay(
    lower: Mapping[str, Any], upper: Mapping[str, Any], swaps: Swaps | None = None
) -> dict[str, Any]:
    """One spec over another. A part whose type changes keeps the options that `swaps` allows."""
    merged: dict[str, Any] = _merge(_spelled_out(lower), _spelled_out(upper), swaps)
    merged.pop("extends", None)
    return merged


def _spelled_out(table: Mapping[str, Any]) -> dict[str, Any]:
    """Expand each name such as `encoder = "lstm"` to a table with that type."""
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
    if not isinstance(lower, Mapping):
        return dict(upper)
    if ("from" in upper and "type" in lower) or ("type" in upper and "from" in lower):
        return dict(upper)  # `from` names a part as `type` does, so either replaces the other.
    if _changes_type(lower, upper):
        lower = swaps.keep(key, lower, upper) if swaps else {}
    kept = {name: value for name, value in lower.items() if _ALTERNATIVES.get(name) not in upper}
    return kept | {k: _merge(lower.get(k), value, swaps, (*key, k)) for k, value in upper.items()}


def _takes_parts(key: Key) -> bool:
    """Whether an option is named for a kind, and so takes a name, a table, or a list of these.

    A table's options go to the part that is named below it, or to each of a list above or below.
    """
    names = [step for step in key if isinstance(step, str)]
    return len(names) > 1 and names[-1] in catalog().kinds


def _are_options(table: Any) -> bool:
    return isinstance(table, Mapping) and all(isinstance(k, str) and k != "type" for k in table)


def _are_indices(table: Any) -> bool:
    return isinstance(table, Mapping) and all(isinstance(index, int) for index in table)


def _changes_type(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> bool:
    """Whether two tables name different parts. "recurrent:lstm" is the same as "lstm"."""
    names = {str(table["type"]).rpartition(":")[2] for table in (lower, upper) if "type" in table}
    return len(names) > 1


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


# A part whose type changes


@attrs.define
class Swaps:
    """Decides for `overlay` which options outlast a change of a part's type.

    The new type keeps those of the user's that mean the same to it: sizes, options with the same
    default, and within one family of classes everything. Any other that it has too must be given
    again. A variant is there to be compared with the original, so within a family it keeps the
    preset's too. An option that the new type lists as `carried` is kept wherever it came from.

    `unclear` gathers those that must be given again, with the reason.
    Sizes that a preset has `planned` are kept for a variant as the user's own are. So is all else
    that was planned for a part's own family, unless the part has another default for it.
    """

    origins: Origins
    class_of: Callable[[str, Any], type | None]
    planned: bool = False
    unclear: dict[Key, str] = attrs.Factory(dict)

    def keep(self, key: Key, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        """The options of the `old` table that stay under the `new` one, which has another type."""
        before, after = self._class_in(key, old), self._class_in(key, new)
        if after is None:
            return {}
        before = before or after  # A table with no type has options for whichever comes.
        related = issubclass(after, before) or issubclass(before, after)
        varied = self._gives("variant", (*key, "type"))
        kept, had, fields, given = {}, options_of(before), options_of(after), _options(new)
        for name, value in _options(old).items():
            if name not in fields or (name in given and name not in new):
                continue
            # An expansion is a ratio of widths. One that is worked out, as an expert's, is a share.
            is_ratio = name == "expansion" and not hasattr(fields[name].default, "factory")
            is_size = is_ratio or int in arms(fields[name].type)
            if name in getattr(after, "carried", ()):
                kept[name] = value
            elif name in old and not self._gives("user", (*key, name)):
                inherits = related and name in had and _has_default_of(fields[name], had[name])
                if (varied and related) or (self.planned and (inherits or (varied and is_size))):
                    kept[name] = value
            elif (
                related or is_size or name not in had or _is_default(fields[name], value, had[name])
            ):
                kept[name] = value
            else:
                self.unclear[*key, name] = (
                    f"{shown(as_table(value))} was set for {before.__name__}, and may not suit "
                    f"{after.__name__}. Give {name} again with the new type, or leave it out."
                )
        return kept

    def in_place_of_list(self, key: Key, old: Sequence[Any], new: Any) -> Any:
        """`new`, a part or a list, with the `carried` options that the `old` parts had in turn."""
        parts = new if isinstance(new, list | tuple) else [new]
        entries, has_carried = [], False
        for place in range(math.lcm(len(old), len(parts))):
            before, after = _typed(old[place % len(old)]), _typed(parts[place % len(parts)])
            names = getattr(self._class_in(key, after), "carried", ())
            carried = {name: value for name, value in _options(before).items() if name in names}
            entries.append(carried | _options(after))
            has_carried = has_carried or bool(carried)
        return entries if has_carried else new

    def settled(self, table: dict[str, Any]) -> dict[str, Any]:
        """Clear the options that the merged table gives again. None leaves one to the new type."""
        given = Layer("", table)
        for key in [key for key in self.unclear if given.depth(key) == len(key)]:
            del self.unclear[key]
            if given.at(key) is None:
                del given.at(key[:-1])[key[-1]]
        return table

    def _class_in(self, key: Key, table: Mapping[str, Any]) -> type | None:
        kind = next((step for step in reversed(key) if isinstance(step, str)), "")
        return self.class_of(kind, table.get("type"))

    def _gives(self, role: str, key: Key) -> bool:
        layers = self.origins.layers
        return any(layer.role == role and layer.depth(key) == len(key) for layer in layers)


def _typed(part: Any) -> Mapping[str, Any]:
    return part if isinstance(part, Mapping) else {"type": part}


def _options(table: Mapping[str, Any]) -> dict[str, Any]:
    """A table's keys, and the options that were set on a part which stands as its type."""
    part, given = table.get("type"), {}
    if isinstance(part, Part):
        fields = options_of(type(part))
        given = {k: v for k, v in values_of(part).items() if _was_set(part, fields[k], v)}
    return given | dict(table)


def _was_set(part: Part, field: attrs.Attribute[Any], value: Any) -> bool:
    default: Any = field.default
    if hasattr(default, "factory"):
        default = default.factory(part) if default.takes_self else default.factory()
    return bool(value != default)


def _is_default(field: attrs.Attribute[Any], value: Any, old: attrs.Attribute[Any]) -> bool:
    """Whether the field's default is `value`, or is that of the `old` field."""
    return as_table(field.default) == as_table(value) or _has_default_of(field, old)


def _has_default_of(field: attrs.Attribute[Any], old: attrs.Attribute[Any]) -> bool:
    return bool(as_table(field.default) == as_table(old.default))
