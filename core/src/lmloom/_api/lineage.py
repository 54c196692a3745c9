"""What the runs that a model began from, with `model.from`, were trained on."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import attrs

from lmloom._api.manifest import digest
from lmloom._api.run_folder import BEST, LATEST, RunFolder
from lmloom._config.resolve import RawSpec
from lmloom._config.spec import Spec
from lmloom._data.mixture import leaves
from lmloom._data.splits import SPLITS, Split, TextSplit
from lmloom._data.trained_on import Training
from lmloom._errors import LmloomError
from lmloom._toml.origins import Origins

_TOLERATED = 0.02  # of a split. Corpora that are unrelated may share as much.
_FOR_TRAINING = ("callback", "loader", "optimizer", "schedule")


def run_fingerprint(run: RunFolder, checkpoint: str) -> str:
    """Of its weights and its vocabulary."""
    return digest([sorted(run.checkpoint(checkpoint).weight_checksums), run.manifest().tokenizer])


def earlier_trainings(spec: Spec) -> Iterator[tuple[str, Training]]:
    """Each run's folder and training, the nearest first, as far back as the runs are unchanged."""
    name, seen = spec.model.from_, set()
    expected = getattr(name, "_fingerprint", None)
    with contextlib.suppress(LmloomError):
        while name and not name.parts[0] and name not in seen:
            seen.add(name)
            manifest, stored = (run := RunFolder(name)).manifest(), run.spec()
            if expected and expected != run_fingerprint(run, BEST if run.has(BEST) else LATEST):
                return
            table = {key: value for key, value in stored.table.items() if key not in _FOR_TRAINING}
            layer = attrs.evolve(stored, table=table)
            spec = RawSpec(Origins([layer]), (), manifest.parts).as_stored()
            if spec.data and "train" in manifest.data and run.history():
                yield name, Training(spec.data, manifest.data)
            name, expected = spec.model.from_, manifest.models.get("model.from")


def refuse_if_trained_on(spec: Spec, splits: Mapping[str, Split]) -> None:
    """A run may not hold out what an earlier one trained on, unless it has the same split."""
    repeats = any(isinstance(part, TextSplit) and part.repeats for part in leaves(splits["train"]))
    if repeats or not spec.data or spec.data.held_out_copies == "keep":
        return
    for folder, training in earlier_trainings(spec):
        theirs = training.fingerprints
        if "validation" not in theirs and is_same_data(theirs["train"], splits["train"]):
            continue  # No part of this data is new, so no split would do better.
        for name in SPLITS[1:]:
            if name not in splits or splits[name].fingerprint == theirs.get(name):
                continue
            split = functools.partial(splits.__getitem__, name)
            if (share := training.share_of_held_out(split().fingerprint, split)) > _TOLERATED:
                raise LmloomError(
                    f"model.from: {folder} was trained on {share:.0%} of this run's {name} data, "
                    f"so its figures would be too good. Set data.{name} to a file of new data, or "
                    'to 0. To go on all the same, set data.held_out_copies = "keep".'
                )


def is_same_data(fingerprint: str, split: Split) -> bool:
    """Whether two splits are cut from the same text."""
    return fingerprint.partition("[")[0] == split.fingerprint.partition("[")[0]
