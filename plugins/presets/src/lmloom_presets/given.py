"""Looking into a spec that has not been checked yet."""

from collections.abc import Mapping
from typing import Any


def named(given: Mapping[str, Any], table: str) -> object:
    return value(given, table, "type")


def value(given: Mapping[str, Any], table: str, key: str) -> object:
    section = given.get(table)
    return section.get(key) if isinstance(section, Mapping) else getattr(section, key, None)


def number(given: Mapping[str, Any], table: str, key: str, otherwise: float) -> float:
    """The user's own value, if it is one that the spec could accept."""
    own = value(given, table, key)
    return own if isinstance(own, int | float) and 1e-9 < own < 2**63 else otherwise
