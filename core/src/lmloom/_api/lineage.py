"""What the runs that a model began from, with `model.from`, were trained on."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs

from lmloom._api.manifest import digest
from lmloom._api.run_folder import BEST, LATEST, RunFolder
from lmloom._config.resolve import RawSpec
from lmloom._data.default_parts import open_corpus
from lmloom._errors import LmloomError
from lmloom._interfaces.corpus import HELD_OUT, Corpus, Split
from lmloom._interfaces.data import Data
from lmloom._interfaces.spec import Spec
from lmloom._runtime.console import Console
from lmloom._toml.origins import Origins

_TOLERATED = 0.02  # of a split. Corpora that are unrelated may share as much.
_FOR_TRAINING = ("callback", "loader", "optimizer", "schedule")


class Training(NamedTuple):
    """What a run was trained on: its `[data]`, and the `fingerprints` that its splits had."""

    data: Data
    fingerprints: Mapping[str, str]

    def share_of(self, split: Split) -> float:
        return open_corpus(self.data, Console(False)).trained_on(self.fingerprints, split)


def run_fingerprint(run: RunFolder, checkpoint: str) -> str:
    """Hash the weights and the vocabulary of a run."""
    return digest([sorted(run.checkpoint(checkpoint).weight_checksums), run.manifest().tokenizer])


def earlier_trainings(spec: Spec) -> Iterator[tuple[str, Training]]:
    """Each run's folder and training, the nearest first, as far back as the runs are unchanged."""
    name, seen = spec.model.from_, set()
    expected = getattr(name, "_fingerprint", None)
    with contextlib.suppress(LmloomError):
        while name and not name.parts[0] and name not in seen:
            seen.add(name)
            run = RunFolder(name)
            manifest, stored = run.manifest(), run.spec()
            if expected and expected != run_fingerprint(run, BEST if run.has(BEST) else LATEST):
                return
            table = {key: value for key, value in stored.table.items() if key not in _FOR_TRAINING}
            layer = attrs.evolve(stored, table=table)
            spec = RawSpec(Origins([layer]), (), manifest.parts).as_stored()
            if spec.data and "train" in manifest.data and run.history():
                yield name, Training(spec.data, manifest.data)
            name, expected = spec.model.from_, manifest.models.get("model.from")


def refuse_if_trained_on(spec: Spec, corpus: Corpus) -> None:
    """A run may not hold out what an earlier one trained on, unless it has the same split."""
    if corpus.keeps_copies():
        return
    for folder, training in earlier_trainings(spec):
        theirs = training.fingerprints
        if "validation" not in theirs and is_same_data(theirs, corpus):
            continue  # No part of this data is new, so no split would do better.
        for name in HELD_OUT:
            split = corpus.split(name)
            if not split or split.fingerprint == theirs.get(name):
                continue
            if (share := training.share_of(split)) > _TOLERATED:
                raise LmloomError(
                    f"model.from: {folder} was trained on {share:.0%} of this run's {name} data, "
                    f"so its figures would be too good. Set data.{name} to a file of new data, or "
                    'to 0. To go on all the same, set data.held_out_copies = "keep".'
                )


def is_same_data(fingerprints: Mapping[str, str], corpus: Corpus) -> bool:
    """Whether a run's training split is cut from the same data as that of a corpus."""
    theirs, ours = fingerprints.get("train", ""), corpus.fingerprints()["train"]
    return theirs.partition("[")[0] == ours.partition("[")[0]
