"""Looking into a spec that has not been checked yet."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import lmloom


def part_in(section: object, kind: str) -> Any:
    """The part or the class that a section of a spec names, or None if it names none."""
    named = _type_of(section)
    try:
        return lmloom.get(kind, named) if isinstance(named, str) else named
    except lmloom.LmloomError:
        return None


def declared(given: Mapping[str, Any], kind: str, name: str, otherwise: object = None) -> Any:
    """What the spec's part of this kind declares through its interface, such as `masked`."""
    return getattr(part_in(given.get(kind), kind), name, otherwise)


def uses(given: Mapping[str, Any], kind: str, name: str) -> bool:
    """Whether the spec has a part that the presets have tuned numbers for, or a subclass of it."""
    part, tuned = part_in(given.get(kind), kind), part_in(name, kind)
    return bool(tuned) and issubclass(part if isinstance(part, type) else type(part), tuned)


def value(given: Mapping[str, Any], table: str, key: str) -> object:
    """An option that the spec sets, in a table or on a part."""
    section = given.get(table)
    if isinstance(section, Mapping) and key in section:
        return section[key]
    part = _type_of(section)
    return getattr(part, key, None) if isinstance(part, lmloom.Part) else None


def _type_of(section: object) -> object:
    return section.get("type") if isinstance(section, Mapping) else section


def number(given: Mapping[str, Any], table: str, key: str, otherwise: float) -> float:
    """The user's own value, if it is one that the spec could accept."""
    own = value(given, table, key)
    return own if isinstance(own, int | float) and 1e-9 < own < 2**63 else otherwise


def whole_layers(given: Mapping[str, Any], layers: int) -> int:
    """The nearest number of layers that holds each of the encoder's lists of parts in full."""
    lists = (value(given, "encoder", key) for key in ("positions", "attention", "feed_forward"))
    period = math.lcm(*(len(parts) or 1 for parts in lists if isinstance(parts, list | tuple)))
    return period * max(round(layers / period), 1)


def attentions(given: Mapping[str, Any]) -> Sequence[object]:
    named = value(given, "encoder", "attention")
    return named if isinstance(named, list | tuple) else [named]


def looks_ahead(given: Mapping[str, Any]) -> bool:
    """Whether each attention that the spec names can see later tokens."""
    parts = (part_in(part, "attention") for part in attentions(given))
    return all(getattr(part, "looks_ahead", True) for part in parts)


def capped(given: Mapping[str, Any], tokens: float) -> float:
    """The tokens of a row, lowered to any limit that the spec sets."""
    caps = ("train", "window"), ("data", "max_length")
    return min(tokens, *(number(given, *key, tokens) for key in caps))
