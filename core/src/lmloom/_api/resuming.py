"""The spec of a run that goes on, which must be the one that it began with."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from lmloom._api.inheritance import with_tokenizer
from lmloom._api.loading import fingerprint
from lmloom._api.manifest import deciding
from lmloom._api.planning import with_fitted_head
from lmloom._api.run_folder import LATEST, RunFolder, RunMetadata
from lmloom._config.dependencies import model_names, pinned
from lmloom._config.resolve import RawSpec
from lmloom._config.serialize import as_table, differences, with_learned_state, without_files
from lmloom._data.default_parts import open_corpus
from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.corpus import HELD_OUT, Corpus
from lmloom._interfaces.source import ModelName
from lmloom._interfaces.spec import Spec, TrainOptions, parts_of
from lmloom._runtime.console import Console
from lmloom._toml.origins import Layer, Origins
from lmloom._toml.values import shown

# What a resumed run may change. Data and other models may move, being known by fingerprints.
_FREE_KEYS = {
    *(f"train.{name}" for name in ("steps", "epochs", "eval_every", "patience")),
    *(f"train.{name}" for name in TrainOptions.neutral),
}


def resolve_resumed(
    raw: RawSpec, run: RunFolder, console: Console, *, branching: bool
) -> tuple[Spec, Corpus]:
    """The run's own spec stands in for the preset, which may choose otherwise by now."""
    manifest, stored = run.manifest(), run.spec()
    base = dict(stored.table)
    base["train"] = {k: v for k, v in base["train"].items() if not k.endswith("_every")}
    stored = attrs.evolve(stored, table=base)
    raw = attrs.evolve(with_tokenizer(raw), provenance=manifest.parts)
    spec = _with_stored_lists(raw, stored).resolve(stored, training=True)
    assert spec.data
    corpus = open_corpus(spec.data, console)
    spec = with_fitted_head(spec, corpus)  # One that comes as an object has not been.
    before = {**_as_read_now(stored, raw, spec)}
    if branching and spec.schedule:
        before["schedule"] = as_table(spec.schedule)
    changes = list(_changes(before, spec, manifest.models))
    spec = pinned(spec, lambda key, _: manifest.models.get(key))
    tokenizer = spec.tokenizer if changes else with_learned_state(spec.tokenizer, run.learned())
    changes += [
        f"the {name} data is not the same"
        for name, *_ in differences(manifest.data, dict(corpus.fingerprints()))
    ]
    if changes:
        raise LmloomError(
            "\n  ".join(
                [f"cannot {'branch from' if branching else 'resume'} {run.path}:", *changes]
            )
        )
    return attrs.evolve(spec, tokenizer=tokenizer), corpus


def _with_stored_lists(raw: RawSpec, stored: Layer) -> RawSpec:
    """A list replaces the stored one whole, so the tables in one get their other keys back."""
    omitted = _omitted(raw.given.get("data"), stored.table.get("data"))
    if not omitted:
        return raw
    layer = attrs.evolve(stored, table={"data": omitted})
    return attrs.evolve(raw, origins=Origins([*raw.origins.layers, layer], raw.origins.main))


def _omitted(new: Any, old: Any, *, in_list: bool = False) -> dict[Any, Any]:
    """The keys that the tables in the lists of `new` lack, and their twins in `old` have."""
    pairs: dict[Any, tuple[Any, Any]] = {}
    omitted: dict[Any, Any] = {}
    if isinstance(new, list | tuple) and isinstance(old, list):
        pairs, in_list = dict(enumerate(zip(new, old, strict=False))), True
    elif isinstance(new, Mapping) and isinstance(old, Mapping):
        if "type" in new and new["type"] != old.get("type"):
            return {}
        pairs = {key: (new[key], old[key]) for key in old if key in new}
        omitted = {key: old[key] for key in old if in_list and key not in new}
    inner = {key: _omitted(*pair, in_list=in_list) for key, pair in pairs.items()}
    return omitted | {key: keys for key, keys in inner.items() if keys}


def kept_intervals(options: TrainOptions, run: RunFolder) -> TrainOptions:
    """A run that keeps its length keeps those of its intervals that the spec leaves out."""
    had = run.spec().table["train"]
    if (had.get("steps"), had.get("epochs")) != (options.steps, options.epochs):
        return options
    return attrs.evolve(
        options,
        eval_every=options.eval_every or had["eval_every"],
        save_every=options.save_every or had["save_every"],
    )


def with_code_changes(metadata: RunMetadata, earlier: RunFolder, changes: list[str]) -> RunMetadata:
    """Add the earlier run's record of its code, and any `changes` from its last checkpoint on."""
    record = earlier.manifest().code_changes
    if changes:
        state = earlier.checkpoint(LATEST).state(lambda _, tensor: tensor.new_empty(0))
        record = [*record, {"step": state["progress"][0], "changes": changes}]
    return attrs.evolve(metadata, manifest=metadata.manifest.after(record))


def _as_read_now(stored: Layer, raw: RawSpec, spec: Spec) -> Mapping[str, Any]:
    """A run's spec with any options that its parts have gained, under their present names.

    Of its callbacks it has those that change training.
    """
    classes = [type(part) for _, part in parts_of(spec)]

    def read(**tables: Any) -> Spec:
        layer = attrs.evolve(stored, table={**stored.table, **tables})
        return RawSpec(Origins([layer]), classes, raw.provenance).as_stored()

    try:
        table: dict[str, Any] = as_table(read(callback=[]))
    except SpecError:  # It names a part that `spec` has replaced.
        return {**stored.table, "callback": as_table(deciding(spec).callback)}
    for callback in stored.table.get("callback", ()):
        try:
            table["callback"] += as_table(deciding(read(callback=[callback])).callback)
        except SpecError:  # A bare class is stored only if it changes training.
            table["callback"] += [callback] * callback["type"].startswith("python:")
    return table


def _changes(before: Mapping[str, Any], spec: Spec, known: Collection[str]) -> Iterator[str]:
    """Another model may move. If it is opened again, its fingerprint, if `known`, has to match."""
    free, sizes = _FREE_KEYS, ("batch_size", "accumulate")  # One may make up for the other.
    if math.prod(before["train"][key] for key in sizes) == spec.train.rows:
        free = free | {f"train.{key}" for key in sizes}
    models = {re.sub(r"\[\d+]$", "", key) for key in model_names(spec)}
    then, now = (
        {**table, "data": without_files(table["data"], ("train", *HELD_OUT, "unlabelled"))}
        for table in (before, as_table(deciding(spec)))
    )
    for key, old, new in differences(then, now):
        if key in models and _last_steps(old) == _last_steps(new):
            if key != "model.from" and not known and any(map(_differ, _listed(old), _listed(new))):
                yield f"{key} was {shown(old)}, and {shown(new)} is another model"
        elif key not in free and not key.startswith("train.parallel."):
            yield f"{key} was {shown(old)} and is now {shown(new)}"


def _listed(names: object) -> list[ModelName]:
    return [*map(ModelName, names if isinstance(names, list) else [names])]


def _last_steps(names: object) -> list[str]:
    return [Path(name.parts[1]).name for name in _listed(names)]


def _differ(old: ModelName, new: ModelName) -> bool:
    """A model that is no longer in its old place has moved."""
    try:
        return fingerprint(old) != fingerprint(new)
    except LmloomError:
        return False
