"""Opens a model: a run folder, or "source:name"."""

import abc
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, cast

import attrs
import torch

from lmloom._api.manifest import digest
from lmloom._api.model import Model, PathLike
from lmloom._api.run_folder import BEST, LATEST, METRICS
from lmloom._api.stored_run import StoredRun
from lmloom._errors import LmloomError
from lmloom._interfaces.part import Part
from lmloom._interfaces.source import ModelName
from lmloom._interfaces.spec import Spec
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._model.memory import within_memory
from lmloom._model.narrow import SHARES, WIDTH, narrow, usable
from lmloom._model.weights import HOLLOW, Uninitialised, adapt
from lmloom._registry.discovery import catalog
from lmloom._runtime.devices import RNG_LOCK, pick_device, seeded
from lmloom._training.checkpoints import weight_checksums


class ModelSource(Part):
    """Makes "NAME:anything" work wherever a MODEL does. Implement `open`."""

    kind = "model_source"

    @abc.abstractmethod
    def open(self, name: str) -> Model:
        """The model called `name`, which is what follows the colon. Raise `LmloomError` if none.

        Weights that it gives to `lmloom.build` are narrowed at once, if the user asks for that.
        """

    def tokenizer(self, name: str) -> Tokenizer:
        """That model's tokenizer. Override it if one can be had without the weights."""
        return self.open(name).tokenizer


def load(
    model: PathLike,
    *,
    device: str | torch.device = "auto",
    checkpoint: Literal["best", "latest"] = "best",
    parts: Iterable[type[Part]] = (),
    weights: str = "float32",
    allow_code_change: bool = False,
) -> Model:
    """Open a run folder or "source:name", in evaluation mode.

    `parts` are a run's classes that no plugin supplies. `weights` says how matrices are held:
    "bfloat16" and "int8" round them, and "auto" takes 16 bits only where no value changes. A narrow
    matrix is faster to generate with, and cannot be trained. A run is refused if the code of its
    parts has been edited, unless you `allow_code_change`.
    """
    target = pick_device(device)
    if checkpoint not in ("best", "latest"):
        raise LmloomError(f'checkpoint is "best" or "latest", not "{checkpoint}"')
    if weights not in SHARES:
        raise LmloomError(f'weights is one of {", ".join(SHARES)}, not "{weights}"')
    refuse_if_sourceless(model)
    whole = ModelName.parse(model)
    weights = "float32" if whole._fingerprint else usable(weights, target)
    source, name = whole.parts
    if source:
        token = WIDTH.set(weights)  # What the source gives to `build` is narrowed as it arrives.
        try:
            opened = _source(source).open(name)
        finally:
            WIDTH.reset(token)
        narrow(opened, weights)
    else:
        run = StoredRun.open(model)
        spec = run.fitted(run.spec([*parts]))
        if not allow_code_change:
            run.refuse_if_edited(spec)
        saved = run.checkpoint(BEST if checkpoint == "best" else LATEST)
        opened = blank_model(spec, run.manifest.data, SHARES[weights])
        saved.fill(opened, weights)
        opened.history, opened.flops_version = run.folder.history(), run.manifest.flops_version
    expected = None if HOLLOW.get() else whole._fingerprint
    if expected and expected != fingerprint_if_any(whole, opened):
        raise LmloomError(
            f"{whole} has changed since this run began with it. Put the earlier model back, or "
            "train this run again."
        )
    return opened.to(target).eval()


def refuse_if_sourceless(model: PathLike, folder: Path = Path()) -> None:
    """Refuse a name such as "gpt2" or "owner/model" that is no folder, but may be on a hub."""
    found = re.fullmatch(r"(\w[\w.-]*)(/[\w.-]+)?(@[\w.-]+)?", os.fspath(model))
    names = [f"{entry.name}:{model}" for entry in catalog().kinds.get(ModelSource.kind, ())]
    if found and names and not (folder / found[1]).exists():
        raise LmloomError(
            f"{model} is not a run: there is no such folder. For a pretrained model of that name, "
            f"write {' or '.join(names)}"
        )


def fingerprint_if_any(name: ModelName, model: Model | None = None) -> str | None:
    """Hash the weights and the vocabulary under a name. `model` spares opening it again.

    A model that cannot be opened has none. Whichever part needs it will say so.
    """
    try:
        if not name.parts[0]:
            return StoredRun.open(name).fingerprint()
        model = model or load(name, device="cpu")
    except LmloomError:
        return None
    return digest([sorted(weight_checksums(model)), [*model.tokenizer.vocabulary]])


def load_tokenizer(model: PathLike) -> Tokenizer:
    """A model's tokenizer, without its weights."""
    refuse_if_sourceless(model)
    source, name = ModelName.parse(model).parts
    if source:
        return _source(source).tokenizer(name)
    run = StoredRun.open(model)
    spec = run.fitted(run.spec())
    run.refuse_if_edited(spec, Tokenizer.kind)
    return spec.tokenizer


def read_run(folder: PathLike) -> dict[str, Any]:
    """A run's manifest with its `spec` and `history`, as plain data. It needs no plugin.

    Equal values of `tokenizer` mean the same tokenizer, and those in `data` the same text.
    """
    run = StoredRun.open(folder)
    manifest, spec, history = run.manifest, run.table, run.folder.history()
    if len(history) < manifest.rows:
        raise LmloomError(f"{run.path / METRICS} is damaged: it is cut short")
    if manifest.finished:  # Whatever is cut short is noticed, though no weight is read.
        run.learned()
        run.folder.checkpoint(BEST)
    tokenizer = digest([spec.get("tokenizer"), manifest.tokenizer])
    return attrs.asdict(manifest) | {"tokenizer": tokenizer, "spec": spec, "history": history}


def blank_model(spec: Spec, fingerprints: Mapping[str, str], copies: float = 1) -> Model:
    """Make a model whose weights are about to be read. Until then they take up no memory."""
    with RNG_LOCK, seeded(spec.seed, torch.device("cpu")), Uninitialised(), within_memory(copies):
        model = Model(spec, fingerprints)
        adapt(model, blank=True)
    return model


def _source(name: str) -> ModelSource:
    return cast(ModelSource, catalog().find(ModelSource.kind, name).load()())
