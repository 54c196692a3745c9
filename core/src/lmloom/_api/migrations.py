"""Turns the spec of a run that an earlier release stored into today's shape.

A stored spec has every option, so a missing key marks a run from before that option. A migration
gives it the value that the run was trained with. Nothing else in lmloom knows of earlier releases.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from lmloom._config.layers import SpecSource, read_layers
from lmloom._config.resolve import RawSpec
from lmloom._interfaces.part import Part, options_of
from lmloom._registry.discovery import catalog
from lmloom._registry.provenance import Provenance
from lmloom._toml.origins import Origins

Table = dict[str, Any]


def migrated(spec: Mapping[str, Any]) -> Table:
    """A copy of a stored spec, with every migration applied. Today's specs come back unchanged."""
    table = copy.deepcopy(dict(_with_todays_keys(spec)))
    for migrate in _MIGRATIONS:
        migrate(table)
    return table


def read_spec(
    source: SpecSource,
    overrides: Mapping[str, Any] | None = None,
    variant: Mapping[str, Any] | None = None,
) -> RawSpec:
    """A user's spec. If it is a run's spec.toml, or extends one, that gets today's keys.

    It starts a new run, and so has today's defaults for the options that it lacks.
    """
    origins = read_layers(source, overrides, variant)
    layers = [attrs.evolve(layer, table=_with_todays_keys(layer.table)) for layer in origins.layers]
    main = next(new for old, new in zip(origins.layers, layers, strict=True) if old is origins.main)
    return RawSpec(Origins(layers, main))


def migrated_parts(records: list[Provenance]) -> list[Provenance]:
    """A manifest's parts, each with the plugin that has it today."""
    parts = []
    for record in records:
        if (record.kind, record.plugin) == ("embedding", "objectives"):
            home = record.distribution and record.distribution.replace("objectives", "embeddings")
            parts.append(attrs.evolve(record, plugin="embeddings", distribution=home))
        elif (record.name, record.plugin) != ("fast-linear", "optimizers"):
            parts.append(record)
    return parts


def migrated_state(state: Table) -> Table:
    """The state in a checkpoint. It lacked the callbacks' reports, and today's count of FLOPs."""
    return {"remarks": {}, "flop_meter": {"total": None}} | state


def stored_outputs(spec: Mapping[str, Any]) -> str:
    """What a run's head predicts, for a manifest that does not say. `spec` is as it was stored."""
    head = spec.get("head", {})
    return str(head.get("outputs") or head.get("type"))


def implied_by(cls: type[Part]) -> Mapping[str, Any]:
    """The tables that a part implies. Those of 0.2's manual name a head by its `outputs`."""
    head = cls.implies.get("head")
    return {**cls.implies, "head": _by_type(head)} if isinstance(head, Mapping) else cls.implies


# Keys that have gone

_ROTARY = {"type": "rotary", "fraction": 1.0, "factor": 1.0}
_NORMS: dict[str, Table] = {
    "layer": {"type": "layer"},
    "rms": {"type": "rms", "zero_centered": False},
}
_EMBEDDINGS: dict[str, Table] = {
    "learned": {"type": "learned", "scaled": False},
    "one-hot": {"type": "one-hot"},
}


def _with_todays_keys(spec: Mapping[str, Any]) -> Mapping[str, Any]:
    """A spec that 0.1 or 0.2 wrote is known by its `[head]`, which spells out every key."""
    head = spec.get("head")
    if not (isinstance(head, Mapping) and {"outputs", "labels", "reads", "norm"} <= head.keys()):
        return spec
    table = copy.deepcopy(dict(spec))
    table["head"] = _with_own_options(_by_type(head))
    model, encoder = table.get("model"), table.get("encoder")
    if isinstance(model, dict) and "embedding" in model:
        model["embedding"] = _as_table(model["embedding"], _EMBEDDINGS)
    if isinstance(encoder, dict) and {"positions", "attention", "feed_forward"} <= encoder.keys():
        _move_the_rotary_base(encoder)
        if "norm" in encoder:
            encoder["norm"] = _as_table(encoder["norm"], _NORMS)
    if isinstance(table.get("adapter"), list):  # Every model has its products, listed or not.
        table["adapter"] = [a for a in table["adapter"] if a != {"type": "fast-linear"}]
    if isinstance(table.get("train"), dict):
        _name_the_parallel_part(table["train"])
    return table


def _by_type(head: Mapping[str, Any]) -> Table:
    """A head without a `type` was named by its `outputs`."""
    named = {"type": head["outputs"]} if "outputs" in head else {}
    return named | {key: value for key, value in head.items() if key != "outputs"}


def _with_own_options(head: Table) -> Table:
    """Every head had `labels` and `reads`, at their defaults if it had no use for them."""
    entries = catalog().matches("head", str(head["type"]))
    if head["labels"] == []:
        del head["labels"]
    if head["reads"] == "mean" and not any("reads" in options_of(e.load()) for e in entries):
        del head["reads"]
    return head


def _as_table(part: Any, tables: Mapping[str, Table]) -> Any:
    """Some parts were stored as their names while they had their default options."""
    return dict(tables.get(part, {"type": part})) if isinstance(part, str) else part


def _name_the_parallel_part(train: Table) -> None:
    """`parallel` was a word. "ddp" is left to the default, which one process does without."""
    if train.get("parallel") == "ddp":
        del train["parallel"]
    elif train.get("parallel") == "fsdp":
        train["parallel"] = {"type": "fsdp"}


def _move_the_rotary_base(encoder: Table) -> None:
    """A rotation with no `base` took the `rotary_base` of its layer's "multi-head" attention."""
    positions, attentions = (
        encoder[key] if isinstance(encoder[key], list) else [encoder[key]]
        for key in ("positions", "attention")
    )
    bases = [
        attention.pop("rotary_base")
        if isinstance(attention, dict) and {"rotary_base", "qk_norm"} <= attention.keys()
        else 10_000.0
        for attention in attentions
    ]
    period = len(positions) if len(set(bases)) == 1 else math.lcm(len(positions), len(bases))
    tables = []
    for layer in range(min(period, encoder.get("layers", period))):
        table = _as_table(positions[layer % len(positions)], {"rotary": _ROTARY})
        if isinstance(table, dict) and {"fraction", "factor"} <= table.keys():
            table = {"base": bases[layer % len(bases)]} | table
        tables.append(table)
    encoder["positions"] = tables[0] if len(tables) == 1 else tables


# Options that have come


def _data_tables(spec: Table) -> Iterator[Table]:
    """The `[data]` table, if there is one, and those of a mixture's sources."""
    if data := spec.get("data"):
        yield data
        yield from data.get("sources", ()) if data.get("type") == "mixture" else ()


def _keep_the_split(spec: Table) -> None:
    """Fractions were cut from the end, and copies of held-out data were trained on."""
    data = spec.get("data")
    if data and "held_out_copies" not in data:  # A newer mixture may have no `held_out_from`.
        data.setdefault("held_out_from", "end")
        data["held_out_copies"] = "keep"


def _keep_the_reading_of_conversations(spec: Table) -> None:
    """Contexts, weights and labels went unread, and a template could leave text out."""
    for data in _data_tables(spec):
        if data.get("type") in ("chat", "preferences", "data:chat", "data:preferences"):
            data.setdefault("strict", False)


def _keep_the_cuts(spec: Table) -> None:
    """Whatever was longer than the context was cut, token by token."""
    if data := spec.get("data"):
        data.setdefault("too_long", "truncate")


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
]
