"""What becomes of a part's options when a later layer of the spec changes its type.

The new type keeps those of the user's that mean the same to it: sizes, options with the same
default, and within one family of classes everything. Any other that it has too must be given again.
A variant is there to be compared with the original, so within a family it keeps the preset's too.
An option that the new type lists as `carried` is kept wherever it came from.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from lmloom._config.serialize import as_table
from lmloom._interfaces.part import Part, options_of, values_of
from lmloom._toml.origins import Key, Layer, Origins
from lmloom._toml.values import arms, shown


@attrs.define
class Swaps:
    """Decides for `overlay` which options outlast a change of type.

    `unclear` gathers those that must be given again, with the reason.
    Sizes that were `planned` for a budget are kept as the user's own are.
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
            is_size = _is_size(fields[name])
            if name in getattr(after, "carried", ()):
                kept[name] = value
            elif name in old and not self._gives("user", (*key, name)):
                if varied and (related or (self.planned and is_size)):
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
            before, after = _as_table(old[place % len(old)]), _as_table(parts[place % len(parts)])
            names = getattr(self._class_in(key, after), "carried", ())
            carried = {name: value for name, value in _options(before).items() if name in names}
            entries.append(carried | _options(after))
            has_carried = has_carried or bool(carried)
        return entries if has_carried else new

    def settled(self, table: dict[str, Any]) -> dict[str, Any]:
        """An option is clear once it is given again. None leaves it to the new type."""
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


def _as_table(part: Any) -> Mapping[str, Any]:
    return part if isinstance(part, Mapping) else {"type": part}


def _options(table: Mapping[str, Any]) -> dict[str, Any]:
    """A table's keys, and the options that were set on a part which stands as its type."""
    part, given = table.get("type"), {}
    if isinstance(part, Part):
        fields = options_of(type(part))
        given = {k: v for k, v in values_of(part).items() if _was_set(part, fields[k], v)}
    return given | dict(table)


def _was_set(part: Part, field: "attrs.Attribute[Any]", value: Any) -> bool:
    default: Any = field.default
    if hasattr(default, "factory"):
        default = default.factory(part) if default.takes_self else default.factory()
    return bool(value != default)


def _is_default(field: "attrs.Attribute[Any]", value: Any, old: "attrs.Attribute[Any]") -> bool:
    """Whether the field's default is `value`, or is that of the `old` field."""
    return as_table(field.default) in (as_table(value), as_table(old.default))


def _is_size(field: "attrs.Attribute[Any]") -> bool:
    """A whole number, such as a width, or the ratio of two widths."""
    return int in arms(field.type) or field.name == "expansion"
