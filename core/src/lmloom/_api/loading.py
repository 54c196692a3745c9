"""Opens a model: a run folder, or "source:name"."""

import abc
import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import torch

from lmloom._api.code_changes import refuse_if_edited
from lmloom._api.lineage import run_fingerprint
from lmloom._api.manifest import digest
from lmloom._api.model import Model, PathLike
from lmloom._api.run_folder import BEST, LATEST, METRICS, RunFolder
from lmloom._config.dependencies import pinned
from lmloom._config.resolve import RawSpec
from lmloom._config.serialize import with_learned_state
from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.part import Part, options_of
from lmloom._interfaces.source import ModelName
from lmloom._interfaces.spec import Spec
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._model.memory import within_memory
from lmloom._model.narrow import SHARES, WIDTH, narrow, usable
from lmloom._model.weights import HOLLOW, Uninitialised, adapt
from lmloom._registry.discovery import catalog
from lmloom._runtime.devices import RNG_LOCK, pick_device, seeded
from lmloom._toml.origins import Origins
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
        opened = _open_from(_source(source), name, weights)
    else:
        spec = _spec(run := RunFolder(model), (*parts,))
        refuse_if_edited(run, spec, allowed=allow_code_change)
        opened = _open(run, spec, checkpoint, weights)
    if whole._fingerprint and not HOLLOW.get() and whole._fingerprint != fingerprint(whole, opened):
        raise LmloomError(
            f"{whole} has changed since this run began with it. Put the earlier model back, or "
            "train this run again."
        )
    return opened.to(target).eval()


def refuse_if_sourceless(model: PathLike, folder: Path = Path()) -> None:
    """A name such as "gpt2" or "owner/model", of which nothing is there, may be one on a hub."""
    found = re.fullmatch(r"(\w[\w.-]*)(/[\w.-]+)?(@[\w.-]+)?", os.fspath(model))
    if found and not (folder / found[1]).exists():
        names = [f"{entry.name}:{model}" for entry in catalog().of_kind(ModelSource.kind)]
        advice = f". For a pretrained model of that name, write {' or '.join(names)}" * bool(names)
        raise LmloomError(f"{model} is not a run: there is no such folder{advice}")


def fingerprint(name: ModelName, model: Model | None = None) -> str:
    """Of the weights and the vocabulary under a name. `model` spares opening it again."""
    if not name.parts[0]:
        run = RunFolder(name)
        return run_fingerprint(run, _checkpoints(run)[0])
    model = model or load(name, device="cpu")
    return digest([sorted(weight_checksums(model)), [*model.tokenizer.vocabulary]])


def with_fingerprints(spec: Spec, base: Model | None) -> Spec:
    """A model that cannot be opened gets none. Whichever part needs it will say so."""
    if HOLLOW.get():
        return spec

    def find(key: str, name: ModelName) -> str | None:
        with contextlib.suppress(LmloomError):
            return fingerprint(name, base if key == "model.from" else None)
        return None

    return pinned(spec, find)


def load_tokenizer(model: PathLike) -> Tokenizer:
    """A model's tokenizer, without its weights."""
    refuse_if_sourceless(model)
    source, name = ModelName.parse(model).parts
    if source:
        return _source(source).tokenizer(name)
    spec = _spec(run := RunFolder(model), ())
    refuse_if_edited(run, spec, allowed=False, only=Tokenizer.kind)
    return spec.tokenizer


def read_run(folder: PathLike) -> dict[str, Any]:
    """A run's manifest with its `spec` and `history`, as plain data. It needs no plugin.

    Equal values of `tokenizer` mean the same tokenizer, and those in `data` the same text.
    """
    run = RunFolder(folder)
    manifest, spec, history = run.manifest(), dict(run.spec().table), run.history()
    if len(history) < manifest.rows:
        raise LmloomError(f"{run.path / METRICS} is damaged: it is cut short")
    if manifest.finished:  # Whatever is cut short is noticed, though no weight is read.
        run.learned()
        run.checkpoint(BEST)
    tokenizer = digest([_with_defaults(spec.get("tokenizer")), manifest.tokenizer])
    return attrs.asdict(manifest) | {"tokenizer": tokenizer, "spec": spec, "history": history}


def _with_defaults(table: Any) -> Any:
    """A tokenizer is the same one after its class has gained an option."""
    with contextlib.suppress(LmloomError, KeyError, TypeError):
        fields = options_of(catalog().find(Tokenizer.kind, table["type"]).load())
        return {k: f.default for k, f in fields.items() if isinstance(f.default, str | int)} | table
    return table


def blank_model(spec: Spec, fingerprints: Mapping[str, str], copies: float = 1) -> Model:
    """One whose weights are all about to be read. Until then they take up no memory."""
    with RNG_LOCK, seeded(spec.seed, torch.device("cpu")), Uninitialised(), within_memory(copies):
        adapt(model := Model(spec, fingerprints), blank=True)
    return model


def _source(name: str) -> ModelSource:
    source = catalog().find(ModelSource.kind, name).load()()
    assert isinstance(source, ModelSource)
    return source


def _open_from(source: ModelSource, name: str, width: str) -> Model:
    """The weights that a source gives to `build` are narrowed as they arrive, and others after."""
    token = WIDTH.set(width)
    try:
        model = source.open(name)
    finally:
        WIDTH.reset(token)
    narrow(model, width)
    return model


def _open(run: RunFolder, spec: Spec, checkpoint: str, width: str) -> Model:
    fingerprints, names = run.manifest().data, _checkpoints(run)
    model = blank_model(spec, fingerprints, SHARES[width])
    run.checkpoint(names[0 if checkpoint == "best" else -1]).fill(model, width)
    model.history, model.flops_version = run.history(), run.manifest().flops_version
    return model


def _checkpoints(run: RunFolder) -> list[str]:
    if not (names := [name for name in (BEST, LATEST) if run.has(name)]):
        raise LmloomError(f"{run.path} has no checkpoint yet. Train it with --resume.")
    return names


def _spec(run: RunFolder, parts: Sequence[type[Part]]) -> Spec:
    manifest, stored = run.manifest(), run.spec()

    def resolved(*without: str) -> Spec:
        table = {key: value for key, value in stored.table.items() if key not in without}
        table["train"] = {key: value for key, value in table["train"].items() if key not in without}
        raw = RawSpec(Origins([attrs.evolve(stored, table=table)]), parts, manifest.parts)
        return raw.as_stored()

    try:
        spec = resolved("callback")
    except SpecError:  # A model can be used without the parts that only served to train it.
        spec = resolved("callback", "loader", "optimizer", "schedule", "parallel")
    spec = pinned(spec, lambda key, _: manifest.models.get(key))
    return attrs.evolve(spec, tokenizer=with_learned_state(spec.tokenizer, run.learned()))
