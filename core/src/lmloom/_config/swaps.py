"""What becomes of a part's options when a later layer of the spec changes its type.

They are dropped, as they belonged to another class. But a variant is there to be compared with
the original, so it keeps the sizes that the user gave, and within one family of classes everything.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from lmloom._interfaces.part import Part, options_of, values_of
from lmloom._toml.origins import Key, Origins
from lmloom._toml.values import arms


@attrs.define
class Swaps:
    """`keep` serves `overlay`. `dropped` gathers the user's options that a new type has too.

    Sizes that were `planned` for a budget are kept as the user's own are.
    """

    origins: Origins
    class_of: Callable[[str, Any], type | None]
    planned: bool = False
    dropped: dict[Key, Any] = attrs.Factory(dict)

    def keep(self, key: Key, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        kind = next((step for step in reversed(key) if isinstance(step, str)), "")
        before, after = (self.class_of(kind, table.get("type")) for table in (old, new))
        if after is None:
            return {}
        related = before is None or issubclass(after, before) or issubclass(before, after)
        varied = self._gives("variant", (*key, "type")) or self._names(key)
        kept, fields = {}, options_of(after)
        for name, value in _options(old).items():
            if name in fields:
                own = name not in old or self._gives("user", (*key, name))
                if varied and (related or ((own or self.planned) and _is_size(fields[name]))):
                    kept[name] = value
                elif own and name not in new:
                    self.dropped[*key, name] = value
        return kept

    def _gives(self, role: str, key: Key) -> bool:
        return any(x.role == role and x.depth(key) == len(key) for x in self.origins.layers)

    def _names(self, key: Key) -> bool:
        """Whether a variant names the part without a table, as in `attention = "mine"`."""
        return self._gives("variant", key) and not isinstance(self.origins.of(key).at(key), Mapping)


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
