"""A run as it is read from its folder: its spec, whether its code has changed, and its lineage."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import attrs
import cattrs
from torch import Tensor

from lmloom._api.manifest import FORMAT, Manifest, deciding, digest, pinned
from lmloom._api.migrations import migrated_manifest, migrated_spec, migrated_state
from lmloom._api.run_folder import BEST, LATEST, MANIFEST, SPEC, TOKENIZER, RunFolder, seal
from lmloom._config.resolve import find_part, spec_from
from lmloom._config.serialize import with_learned_state
from lmloom._data.default_parts import open_corpus
from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.corpus import HELD_OUT, Corpus, Split
from lmloom._interfaces.data import Data
from lmloom._interfaces.part import Part
from lmloom._interfaces.spec import Spec
from lmloom._registry.discovery import catalog
from lmloom._registry.fingerprints import ALLOW_CODE_CHANGE, PYTHON
from lmloom._runtime.console import Console
from lmloom._toml import Layer, Origins, TableReader, parse_toml
from lmloom._training.checkpoints import Checkpoint, Keys

_FOR_TRAINING = ("callback", "loader", "optimizer", "schedule", "parallel")
_TOLERATED = 0.02  # of a split. Corpora that are unrelated may share as much.
_FLAG = "--allow-code-change, or allow_code_change=True in Python"


@attrs.frozen
class StoredRun:
    """A run's `manifest` and the `table` of its spec, checked and in today's shape."""

    folder: RunFolder
    manifest: Manifest
    table: Mapping[str, Any]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        folder = RunFolder(path)
        if not folder.has(MANIFEST):
            reason = f"it has no {MANIFEST}" if folder.path.is_dir() else "there is no such folder"
            raise LmloomError(f"{folder.path} is not a run: {reason}")
        with folder.reading(MANIFEST) as content:
            stored = dict(json.loads(content))
            if stored.get("format", FORMAT) > FORMAT:
                raise LmloomError(
                    f"{folder.path} has format {stored['format']}, and this lmloom reads format "
                    f"{FORMAT}. Upgrade lmloom."
                )
            if stored.pop("checksum", None) != digest(stored):
                raise ValueError("it does not match its checksum")
            with folder.reading(SPEC) as text:
                table = parse_toml(text.decode("utf-8-sig"))
                if seal(table).encode() not in text:
                    raise ValueError("it does not match its checksum. To change a run, use --set.")
            try:
                manifest = cattrs.structure(migrated_manifest(stored, table), Manifest)
            except cattrs.BaseValidationError as error:
                raise ValueError(cattrs.transform_error(error, "manifest")[0]) from None
        return cls(folder, manifest, migrated_spec(table, manifest))

    @property
    def path(self) -> Path:
        return self.folder.path

    # Its spec

    def layer(self, table: Mapping[str, Any]) -> Layer:
        """A table that errors blame on the run's spec.toml, and whose paths start from there."""
        return Layer(str(self.path / SPEC), table, self.path)

    def find(self, kind: str, name: str, classes: Iterable[type[Part]] = ()) -> type[Part]:
        """The class that a name meant in this run. It may be one of `classes`, from no plugin."""
        for cls in classes:
            if cls.kind == kind and name in (catalog().name_of(cls), f"python:{cls.__name__}"):
                return cls
        for record in self.manifest.parts:
            if record.covers(kind, name):
                return record.find(name).load()
        return find_part(kind, name)

    def read(self, table: Mapping[str, Any], classes: Sequence[type[Part]]) -> Spec:
        """Read some of its tables, even if their parts have since learned to refuse each other."""
        find = functools.partial(self.find, classes=classes)
        reader = TableReader(Origins([self.layer(table)]), find)
        spec = spec_from(table, reader)
        reader.refuse()
        return pinned(spec, lambda key, _: self.manifest.models.get(key))

    def spec(self, classes: Sequence[type[Part]] = ()) -> Spec:
        """The spec to use the model with. Its tokenizer is not yet `fitted`."""
        try:
            return self.read(_without(self.table, ["callback"]), classes)
        except SpecError:  # A model can be used without the parts that only served to train it.
            train = _without(self.table["train"], _FOR_TRAINING)
            return self.read(_without(self.table, _FOR_TRAINING) | {"train": train}, classes)

    def fitted(self, spec: Spec) -> Spec:
        """Give a spec's tokenizer what this run's has learned."""
        return attrs.evolve(spec, tokenizer=with_learned_state(spec.tokenizer, self.learned()))

    def learned(self) -> dict[str, Any]:
        """What the tokenizer has learned."""
        with self.folder.reading(TOKENIZER) as content:
            state = dict(json.loads(content))
            if digest(state) != self.manifest.tokenizer:
                raise ValueError("it does not match its checksum")
            return state

    # Its weights

    def checkpoint(self, wanted: str = BEST) -> Checkpoint:
        """Open the wanted checkpoint, or the other one if it has that alone."""
        for name in (wanted, BEST, LATEST):
            if self.folder.has(name):
                return self.folder.checkpoint(name)
        raise LmloomError(f"{self.path} has no checkpoint yet. Train it with --resume.")

    def state(self, place: Callable[[Keys, Tensor], Tensor]) -> dict[str, Any]:
        """What resuming needs beside the weights, with what `place` makes of each tensor."""
        return migrated_state(self.folder.checkpoint(LATEST).state(place))

    def fingerprint(self) -> str:
        """Hash the weights and the vocabulary."""
        return digest([sorted(self.checkpoint().weight_checksums), self.manifest.tokenizer])

    # Its code

    def code_changes(self, spec: Spec, *, allowed: bool) -> list[dict[str, Any]]:
        """Extend the record of changes for a run that goes on. Any new one has to be `allowed`."""
        manifest, spec = self.manifest, deciding(spec)
        changes = manifest.changed_plugins(spec) or [*manifest.edited_parts(spec)]
        if not changes:
            return manifest.code_changes
        if not (allowed or os.environ.get(ALLOW_CODE_CHANGE)):
            raise LmloomError(
                f"{self.path} was trained with other code: {'; '.join(changes)}. Put that code "
                f"back, or start again with --overwrite. To go on with the new code, pass {_FLAG}."
            )
        step = self.state(lambda _, tensor: tensor.new_empty(0))["progress"][0]
        return [*manifest.code_changes, {"step": step, "changes": changes}]

    def refuse_if_edited(self, spec: Spec, kind: str = "") -> None:
        """Refuse to open a model if the code of its parts, or of one `kind`, has been edited."""
        if os.environ.get(ALLOW_CODE_CHANGE):
            return
        manifest = self.manifest
        spec = attrs.evolve(spec, loader=None, optimizer=None, schedule=None)
        if edits := "; ".join(manifest.edited_parts(spec, certain=True, kind=kind)):
            raise LmloomError(
                f"{self.path} was trained with other code: {edits}. Put that code back, or "
                f"train it again. To use its weights with the new code, pass {_FLAG}."
            )
        comparable = manifest.code and all(own.startswith(PYTHON) for own in manifest.code.values())
        if not comparable and (changes := "; ".join(manifest.changed_plugins(spec))):
            warnings.warn(
                f"plugins have changed since {self.path} was saved: {changes}", stacklevel=1
            )


def _without(table: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


# What the runs that a model began from, with `model.from`, were trained on


class Training(NamedTuple):
    """What a run was trained on: its `[data]`, and the `fingerprints` that its splits had."""

    data: Data
    fingerprints: Mapping[str, str]

    def share_of(self, split: Split) -> float:
        return open_corpus(self.data, Console(False)).trained_on(self.fingerprints, split)


def earlier_trainings(spec: Spec) -> Iterator[tuple[str, Training]]:
    """Each run's folder and training, the nearest first, as far back as the runs are unchanged."""
    name, seen = spec.model.from_, set()
    with contextlib.suppress(LmloomError):
        while name and not name.parts[0] and name not in seen:
            seen.add(name)
            run = StoredRun.open(name)
            if name._fingerprint and name._fingerprint != run.fingerprint():
                return
            spec = run.spec()
            if spec.data and "train" in run.manifest.data and run.folder.history():
                yield name, Training(spec.data, run.manifest.data)
            name = spec.model.from_


def refuse_if_trained_on(spec: Spec, corpus: Corpus) -> None:
    """Refuse to hold out what an earlier run trained on, unless that run had the same split."""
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
