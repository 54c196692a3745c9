"""Turns what an earlier release stored into today's shape: manifest, spec and checkpoint state.

A stored spec has every option, so a missing key marks a run from before that option. A migration
gives it the value that the run was trained with. Nothing else in lmloom knows of earlier releases.
"""

import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

from lmloom._api.manifest import Manifest
from lmloom._errors import LmloomError
from lmloom._interfaces.part import Part, options_of
from lmloom._registry.discovery import catalog

Table = dict[str, Any]


def migrated_manifest(manifest: Table, spec: Table) -> Table:
    """Fill in the keys that a manifest lacks, with the help of the `spec` as it was stored."""
    head = spec.get("head", {})
    added: Table = {"models": {}, "code": {}, "code_changes": [], "directions": {}}
    added |= {"flops_version": 1, "outputs": head.get("outputs") or head.get("type")}
    parts = []
    for record in map(dict, manifest["parts"]):
        if record["version"] == "0.1.0+all":  # The bundle's own name for 0.1.0.
            record["version"] = "0.1.0"
        if (record["kind"], record["plugin"]) == ("embedding", "objectives"):
            home = record["distribution"]
            record["plugin"] = "embeddings"
            record["distribution"] = home and home.replace("objectives", "embeddings")
        if (record["name"], record["plugin"]) != ("fast-linear", "optimizers"):
            parts.append(record)
    return added | manifest | {"parts": parts}


def migrated_spec(spec: Table, manifest: Manifest) -> Table:
    """Give a stored spec today's keys, and the options that it was trained with but lacks."""
    table = dict(with_todays_keys(spec))
    _keep_the_reading_of_data(table.get("data"))
    _add_the_tokenizers_defaults(table, manifest)
    return table


def migrated_state(state: Table) -> Table:
    """Add what a checkpoint's state lacked: the callbacks' reports, and today's count of FLOPs."""
    return {"remarks": {}, "flop_meter": {"total": None}} | state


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


def with_todays_keys(spec: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rename the keys of a spec that 0.1 or 0.2 wrote, whose `[head]` spells out every key.

    This is all that such a spec needs to start a new run, which has today's defaults otherwise.
    """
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

_STRICT_READERS = ("text", "table", "pairs", "conll", "chat", "preferences")


def _keep_the_reading_of_data(data: Table | None) -> None:
    if not data:
        return
    # Fractions were cut from the end, and copies of held-out data were trained on.
    if "held_out_copies" not in data:  # A newer mixture may have no `held_out_from`.
        data.setdefault("held_out_from", "end")
        data["held_out_copies"] = "keep"
    # Whatever was longer than the context was cut, token by token.
    data.setdefault("too_long", "truncate")
    # Separators and CSV were read as prose, and doubtful columns and labels as they came. The
    # contexts and weights of conversations went unread, and a template could leave text out.
    sources = data.get("sources", ()) if data.get("type") == "mixture" else ()
    for table in (data, *sources):
        if str(table.get("type")).removeprefix("data:") in _STRICT_READERS:
            table.setdefault("strict", False)


def _add_the_tokenizers_defaults(spec: Table, manifest: Manifest) -> None:
    """A tokenizer is the same one after its class, whoever wrote it, has gained an option."""
    for record in manifest.parts:
        with contextlib.suppress(LmloomError, KeyError, TypeError):
            name = spec["tokenizer"]["type"]
            if record.covers("tokenizer", name):
                for key, field in options_of(record.find(name).load()).items():
                    if isinstance(field.default, str | int):
                        spec["tokenizer"].setdefault(key, field.default)
