"""What becomes of a part's options when a later layer of the spec changes its type.

The new type keeps those of the user's that mean the same to it: sizes, options with the same
default, and within one family of classes everything. Any other that it has too must be given again.
A variant is there to be compared with the original, so within a family it keeps the preset's too.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from lmloom._config.serialize import as_table
from lmloom._interfaces.part import Part, options_of, values_of
from lmloom._toml.origins import Key, Layer, Origins
from lmloom._toml.values import arms, shown


@attrs.define
class Swaps:
    """`keep` serves `overlay`. `unclear` gathers the options that must be given again, with why.

    Sizes that were `planned` for a budget are kept as the user's own are.
    """

    origins: Origins
    class_of: Callable[[str, Any], type | None]
    planned: bool = False
    unclear: dict[Key, str] = attrs.Factory(dict)

    def keep(self, key: Key, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        kind = next((step for step in reversed(key) if isinstance(step, str)), "")
        before, after = (self.class_of(kind, table.get("type")) for table in (old, new))
        if after is None:
            return {}
        before = before or after  # A table with no type has options for whichever comes.
        related = issubclass(after, before) or issubclass(before, after)
        varied = self._gives("variant", (*key, "type"))
        kept, had, fields, given = {}, options_of(before), options_of(after), _options(new)
        for name, value in _options(old).items():
            if name not in fields or (name in given and name not in new):
                continue
            is_size, default = _is_size(fields[name]), fields[name].default
            if name in old and not self._gives("user", (*key, name)):
                if varied and (related or (self.planned and is_size)):
                    kept[name] = value
            elif related or is_size or name not in had or default in (value, had[name].default):
                kept[name] = value
            else:
                self.unclear[*key, name] = (
                    f"{shown(as_table(value))} was set for {before.__name__}, and may not suit "
                    f"{after.__name__}. Give {name} again with the new type, or leave it out."
                )
        return kept

    def settled(self, table: dict[str, Any]) -> dict[str, Any]:
        """An option is clear once it is given again. None leaves it to the new type."""
        given = Layer("", table)
        for key in [key for key in self.unclear if given.depth(key) == len(key)]:
            del self.unclear[key]
            if given.at(key) is None:
                del given.at(key[:-1])[key[-1]]
        return table

    def _gives(self, role: str, key: Key) -> bool:
        return any(x.role == role and x.depth(key) == len(key) for x in self.origins.layers)


def _options(table: Mapping[str, Any]) -> dict[str, Any]:
    """With those that were set on a part which stands as the table's type."""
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


def _is_size(field: "attrs.Attribute[Any]") -> bool:
    """A whole number, such as a width, or the ratio of two widths."""
    return int in arms(field.type) or field.name == "expansion"
