"""Turns the spec of a run that an earlier release stored into today's shape.

A stored spec has every option, so a missing key marks a run from before that option. A migration
gives it the value that the run was trained with. Nothing else in lmloom knows of earlier releases.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Table = dict[str, Any]


def migrated(spec: Mapping[str, Any]) -> Table:
    """A copy of a stored spec, with every migration applied. Today's specs come back unchanged."""
    table = copy.deepcopy(dict(spec))
    for migrate in _MIGRATIONS:
        migrate(table)
    return table


def _data_tables(spec: Table) -> Iterator[Table]:
    """The `[data]` table, if there is one, and those of a mixture's sources."""
    if data := spec.get("data"):
        yield data
        yield from data.get("sources", ()) if data.get("type") == "mixture" else ()


def _keep_the_split(spec: Table) -> None:
    """Fractions were cut from the end, and copies of held-out data were trained on."""
    if data := spec.get("data"):
        data.setdefault("held_out_from", "end")
        data.setdefault("held_out_copies", "keep")


def _keep_the_reading_of_conversations(spec: Table) -> None:
    """Contexts, weights and labels went unread, and a template could leave text out."""
    for data in _data_tables(spec):
        if data.get("type") in ("chat", "preferences", "data:chat", "data:preferences"):
            data.setdefault("strict", False)


def _keep_the_cuts(spec: Table) -> None:
    """Whatever was longer than the context was cut, token by token."""
    if data := spec.get("data"):
        data.setdefault("too_long", "legacy")


def _keep_the_rotation(spec: Table) -> None:
    """`positions.base` won over a different `attention.rotary_base`."""
    encoder = spec.get("encoder", {})
    positions, attention = (
        tables if isinstance(tables := encoder.get(key, []), list) else [tables]
        for key in ("positions", "attention")
    )
    if positions and all(isinstance(table, dict) and "base" in table for table in positions):
        for table in attention:
            base = positions[0]["base"]
            if isinstance(table, dict) and table.get("rotary_base", base) != base:
                table["rotary_base"] = 10_000.0


def _keep_the_reading_of_files(spec: Table) -> None:
    """Separators and CSV were read as prose, and doubtful columns and labels as they came."""
    for data in _data_tables(spec):
        if str(data.get("type")).removeprefix("data:") in ("text", "table", "pairs", "conll"):
            data.setdefault("strict", False)


_MIGRATIONS: list[Callable[[Table], None]] = [
    _keep_the_reading_of_files,
    _keep_the_split,
    _keep_the_reading_of_conversations,
    _keep_the_cuts,
    _keep_the_rotation,
]
