"""The files of a run. Each is replaced in one move, so a crash leaves the old one or the new."""

import contextlib
import importlib.metadata
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import filelock
import safetensors
import torch
from torch import nn

from lmloom._errors import LmloomError
from lmloom._json import json_line
from lmloom._registry.catalog import Entry
from lmloom._registry.discovery import catalog
from lmloom._registry.provenance import Provenance, warn_of_changes
from lmloom._run.tensors import write_checkpoint
from lmloom._spec.schema import Spec, parts_of
from lmloom._spec.write import as_table, as_toml, learned_state, refuse_if_unwritable

FORMAT = 1

MANIFEST, SPEC, TOKENIZER, METRICS = "manifest.json", "spec.toml", "tokenizer.json", "metrics.jsonl"
BEST, LATEST = "best.safetensors", "latest.safetensors"
_LOCK, _DRAFT = ".lock", ".draft"


Rows = Sequence[Mapping[str, Any]]


def describe_run(spec: Spec, data: Mapping[str, str]) -> dict[str, str]:
    """The text of the files that say what a run is. `data` has each split's fingerprint."""
    # A callback changes nothing, so one that no spec could name need not be saved.
    named = tuple(each for each in spec.callback if catalog().entry_for(type(each)))
    spec = attrs.evolve(spec, callback=named)
    for _, part in parts_of(spec):
        refuse_if_unwritable(part)
    manifest = {
        "format": FORMAT,
        "lmloom": importlib.metadata.version("lmloom"),
        "torch": torch.__version__,
        "parts": [attrs.asdict(Provenance.of(entry)) for entry in _entries(spec)],
        "data": dict(data),
    }
    return {
        MANIFEST: json.dumps(manifest, indent=2) + "\n",
        SPEC: as_toml(as_table(spec)),
        TOKENIZER: json.dumps(learned_state(spec.tokenizer)) + "\n",
    }


def _entries(spec: Spec) -> list[Entry]:
    known = catalog()
    entries = (known.entry_for(type(part)) for _, part in parts_of(spec))
    return list(dict.fromkeys(filter(None, entries)))


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser()


@attrs.frozen
class RunFolder:
    path: Path = attrs.field(converter=_expanded)

    @property
    def has_weights(self) -> bool:
        return self.has(BEST) or self.has(LATEST)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def manifest(self) -> dict[str, Any]:
        if not self.has(MANIFEST):
            reason = f"it has no {MANIFEST}" if self.path.is_dir() else "there is no such folder"
            raise LmloomError(f"{self.path} is not a run: {reason}")
        manifest = self.read_json(MANIFEST)
        if manifest.get("format") != FORMAT:
            raise LmloomError(
                f"{self.path} has format {manifest.get('format')}, and this lmloom reads format "
                f"{FORMAT}. Upgrade lmloom."
            )
        return manifest

    def provenance(self) -> list[Provenance]:
        try:
            return [Provenance(**record) for record in self.manifest()["parts"]]
        except (KeyError, TypeError, ValueError) as error:
            raise LmloomError(f"{self.path / MANIFEST} is damaged: {error.args[0]}") from None

    def warn_of_changed_plugins(self, spec: Spec) -> None:
        """Callbacks leave no mark on a model, so theirs may change."""
        warn_of_changes(self.path, self.provenance(), _entries(attrs.evolve(spec, callback=())))

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise LmloomError(f"{self.path / name} is damaged: {error}") from None

    def history(self) -> list[dict[str, Any]]:
        """The rows of the metrics, but for a last one that a crash has cut short."""
        lines = (self.path / METRICS).read_bytes().split(b"\n")[:-1] if self.has(METRICS) else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise LmloomError(f"{self.path / METRICS} is damaged: {error}") from None

    def refuse_if_taken(self, *, replace: bool) -> None:
        """Saved weights are replaced only on request, and files that are not a run's never."""
        if self.path.exists() and not self.path.is_dir():
            raise LmloomError(f"{self.path} is a file. A run needs a folder.")
        if not self._is_run() and any(not p.name.startswith(".") for p in self.path.glob("*")):
            raise LmloomError(f"{self.path} holds files and is not a run. Choose another folder.")
        if self.has_weights and not replace:
            resume = "Continue it with --resume" if self.has(LATEST) else "It cannot be resumed"
            raise LmloomError(
                f"{self.path} already holds a run. {resume}. Otherwise replace it with "
                "--overwrite, or choose another folder."
            )

    def _is_run(self) -> bool:
        try:
            return "lmloom" in self.read_json(MANIFEST)
        except LmloomError:
            return False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise LmloomError(f"another process is writing to {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, description: Mapping[str, str], history: Rows, *, keep: bool = False) -> None:
        """Write the files of `describe_run` and the metrics. Weights go, unless told to `keep`."""
        with self._writing():
            for name in () if keep else (BEST, LATEST):
                (self.path / name).unlink(missing_ok=True)
        for name, text in {**description, METRICS: "".join(map(json_line, history))}.items():
            self._write_text(name, text)

    def log(self, row: Mapping[str, Any]) -> None:
        with self._writing(), (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json_line(row))

    def save(self, name: str, model: nn.Module, state: Any = None) -> None:
        self._replace(name, lambda draft: write_checkpoint(draft, model, state))

    def _write_text(self, name: str, text: str) -> None:
        self._replace(name, lambda draft: draft.write_bytes(text.encode()))

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        draft = self.path / _DRAFT
        with self._writing():
            try:
                write(draft)
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
                draft.replace(self.path / name)
            finally:
                draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, safetensors.SafetensorError) as error:
            reason = getattr(error, "strerror", None) or error
            raise LmloomError(
                f"cannot write to {self.path}: {reason}. Any earlier checkpoint there is whole."
            ) from None
