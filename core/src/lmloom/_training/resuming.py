"""The plan of a run that goes on, which must be the plan that it began with."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from lmloom._corpus.splits import SPLITS
from lmloom._errors import LmloomError, SpecError
from lmloom._spec.dependencies import pinned, without_folders
from lmloom._spec.resolve import Draft
from lmloom._spec.schema import Spec, TrainOptions, parts_of
from lmloom._spec.write import as_table, differences, with_learned_state
from lmloom._storage.folder import RunFolder
from lmloom._tables.origins import Layer, Origins
from lmloom._tables.values import shown
from lmloom._training.plan import Plan, find_splits

# What a resumed run may change. Data and other models may move, being known by fingerprints.
_FREE_KEYS = {
    "callback",
    *(f"data.{name}" for name in (*SPLITS, "unlabelled")),
    *(f"train.{name}" for name in ("steps", "epochs", "eval_every", "patience")),
    *(f"train.{name}" for name in TrainOptions.neutral),
}


def plan_resumed(draft: Draft, run: RunFolder) -> Plan:
    """The run's own spec stands in for the preset, which may choose otherwise by now."""
    manifest, stored = run.manifest(), run.spec()
    had = stored.table["train"]
    base = {key: value for key, value in stored.table.items() if key != "callback"}
    base["train"] = {k: v for k, v in had.items() if not k.endswith("_every")}
    stored = attrs.evolve(stored, table=base)
    draft = attrs.evolve(draft, provenance=manifest.parts)
    spec = draft.resolve(stored, training=True)
    run.warn_of_changed_plugins(spec)
    before, free = _as_read_now(stored, draft, spec), _FREE_KEYS
    sizes = ("batch_size", "accumulate")  # One may make up for the other.
    if math.prod(before["train"][key] for key in sizes) == spec.train.rows:
        free = free | {f"train.{key}" for key in sizes}
    changes = [
        f"{key} was {shown(old)} and is now {shown(new)}"
        for key, old, new in differences(before, as_table(without_folders(spec)))
        if key not in free
    ]
    spec = pinned(spec, lambda key, _: manifest.models.get(key))
    tokenizer = spec.tokenizer if changes else with_learned_state(spec.tokenizer, run.learned())
    plan = Plan(attrs.evolve(spec, tokenizer=tokenizer), find_splits(spec.data))
    if (had.get("steps"), had.get("epochs")) == (spec.train.steps, spec.train.epochs):
        plan = attrs.evolve(plan, intervals=(had["eval_every"], had["save_every"]))
    changes += [
        f"the {name} data is not the same"
        for name, *_ in differences(manifest.data, plan.fingerprints)
    ]
    if changes:
        raise LmloomError("\n  ".join([f"cannot resume {run.path}:", *changes]))
    return plan


def _as_read_now(stored: Layer, draft: Draft, spec: Spec) -> Mapping[str, Any]:
    """A run's spec with any options that its parts have gained, under their present names."""
    own = Draft(Origins([stored]), [type(part) for _, part in parts_of(spec)], draft.provenance)
    try:
        table: Mapping[str, Any] = as_table(without_folders(own.as_stored()))
    except SpecError:
        return stored.table  # It names a part that `spec` has replaced.
    return table
