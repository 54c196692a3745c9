"""A spec names its head by `type`, like any part, or by what it predicts: `outputs = "labels"`."""

from collections.abc import Mapping
from typing import Any

from lmloom._config.heads import NoHead, TokenHead
from lmloom._interfaces.head import Head
from lmloom._registry.discovery import catalog

_DEFAULTS = {cls.outputs: cls for cls in (TokenHead, NoHead)}


def by_type(table: Any) -> Any:
    """The table with a `type`, and without `outputs`."""
    if not isinstance(table, Mapping):
        return table
    outputs = table.get("outputs", TokenHead.outputs)
    named = _DEFAULTS.get(outputs, outputs) if isinstance(outputs, str) else outputs
    return {"type": named} | {key: value for key, value in table.items() if key != "outputs"}


def naming(head: Head) -> dict[str, str]:
    """The keys that name it. Where `outputs` says enough, there is no `type`."""
    name = catalog().name_of(type(head))
    is_plain = name == head.outputs or type(head) in _DEFAULTS.values()
    return ({} if is_plain else {"type": name}) | {"outputs": head.outputs}
