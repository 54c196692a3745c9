"""Looking into a spec that has not been checked yet."""

from collections.abc import Mapping
from typing import Any

import lmloom


def uses(given: Mapping[str, Any], kind: str, name: str) -> bool:
    """Whether the spec has that part or a subclass, be it as a name, a class or an object."""
    if (part := _part(given.get(kind))) is None:
        return False
    try:
        cls = lmloom.get(kind, part) if isinstance(part, str) else part
        return issubclass(cls if isinstance(cls, type) else type(cls), lmloom.get(kind, name))
    except lmloom.LmloomError:
        return False


def value(given: Mapping[str, Any], table: str, key: str) -> object:
    if isinstance(section := given.get(table), Mapping) and key in section:
        return section[key]
    return getattr(part, key, None) if isinstance(part := _part(section), lmloom.Part) else None


def _part(section: object) -> object:
    return section.get("type") if isinstance(section, Mapping) else section


def number(given: Mapping[str, Any], table: str, key: str, otherwise: float) -> float:
    """The user's own value, if it is one that the spec could accept."""
    own = value(given, table, key)
    return own if isinstance(own, int | float) and 1e-9 < own < 2**63 else otherwise


def capped(given: Mapping[str, Any], tokens: float) -> float:
    """So many in a row, or as many fewer as the user allows."""
    caps = ("train", "window"), ("data", "max_length")
    return min(tokens, *(number(given, *key, tokens) for key in caps))
