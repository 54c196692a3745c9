"""The files of a run. A crash at any moment leaves a run that opens, the old one or the new."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs

from lmloom._api.atomic import AtomicFolder, locked_folder, remove
from lmloom._api.manifest import Manifest, digest
from lmloom._config import serialize
from lmloom._errors import LmloomError
from lmloom._interfaces.network import Network
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.spec import parts_of
from lmloom._registry.discovery import catalog
from lmloom._toml import parse_toml
from lmloom._training.checkpoints import Checkpoint, Checkpointer, Contents

MANIFEST, SPEC, TOKENIZER, METRICS = "manifest.json", "spec.toml", "tokenizer.json", "metrics.jsonl"
BEST, LATEST = "best.safetensors", "latest.safetensors"
BASE = "base.safetensors"  # the frozen weights beside an adapter, which the checkpoints leave out
# The folder of the earlier checkpoints, and in it one that is being made and one being deleted.
_KEPT, _DRAFT, _DISCARDED = "checkpoints", ".draft", ".discarded"

Rows = Sequence[Mapping[str, Any]]


@attrs.frozen
class RunMetadata:
    """What a run is. It is made before anything is written, as a spec may prove unwritable."""

    manifest: Manifest
    spec: str
    tokenizer: str

    @classmethod
    def of(cls, model: Network, data: Mapping[str, str], **facts: Any) -> Self:
        """Describe a model. The `facts` are those of the manifest that only training knows."""
        # A callback that only watches, and that no spec could name, need not be saved.
        named = tuple(
            callback
            for callback in model.spec.callback
            if callback.changes_training or catalog().entry_for(type(callback))
        )
        spec = attrs.evolve(model.spec, callback=named)
        for _, part in parts_of(spec):
            serialize.refuse_if_unwritable(part)
        learned = json.dumps(serialize.learned_state(spec.tokenizer))
        manifest = attrs.evolve(Manifest.of(model, data, json.loads(learned)), **facts)
        text = serialize.as_toml(serialize.as_table(spec))
        return cls(manifest, f"{text}\n{seal(parse_toml(text))}\n", learned + "\n")

    def write(self, folder: Path, history: Rows) -> None:
        texts = {MANIFEST: self.manifest.text(), SPEC: self.spec, TOKENIZER: self.tokenizer}
        for name, text in (texts | {METRICS: "".join(map(serialize.json_line, history))}).items():
            (folder / name).write_bytes(text.encode())


def seal(spec: Mapping[str, Any]) -> str:
    """The last line of spec.toml. It has its own checksum, as resuming replaces it on its own."""
    return f"# checksum {digest(spec)}"


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser()


@attrs.frozen
class RunFolder:
    """Finds and writes the files of a run. `StoredRun` makes sense of them."""

    path: Path = attrs.field(converter=_expanded)

    @property
    def has_weights(self) -> bool:
        return self.has(BEST) or self.has(LATEST)

    def has(self, name: str) -> bool:
        return self._files.find(name).is_file()

    @property
    def _files(self) -> AtomicFolder:
        return AtomicFolder(self.path, MANIFEST, optional=(BEST, LATEST, BASE))

    def file(self, name: str) -> Path:
        """A file to read. A run may come from anyone, so it must not point at the reader's own."""
        path = self._files.find(name)
        if os.path.dirname(os.path.realpath(path)) != os.path.realpath(path.parent):
            raise LmloomError(f"{path} is a link out of the run. Put a copy of the file there.")
        if not path.is_file():
            raise LmloomError(f"{path} is missing")
        return path

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[bytes]:
        """Yield the bytes of a file, and report an error in the block as damage to that file."""
        try:
            yield self.file(name).read_bytes()
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            raise LmloomError(f"{self.path / name} is damaged: {error}") from None

    def checkpoint(self, name: str) -> Checkpoint:
        return Checkpoint(self.file(name), Checkpoint(self.file(BASE)) if self.has(BASE) else None)

    def history(self) -> list[dict[str, Any]]:
        """The rows of the metrics, but for a last one that a crash has cut short."""
        if not self.has(METRICS):
            return []
        with self.reading(METRICS) as content:
            rows = [dict(json.loads(line)) for line in content.split(b"\n")[:-1]]
            if not all({"step", "tokens", "seconds"} <= row.keys() for row in rows):
                raise ValueError("a row lacks its step, tokens or seconds")
            return rows

    def refuse_if_taken(self, *, replace: bool) -> None:
        """Refuse a folder that holds other files, or a run's weights unless to `replace` them."""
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
        """Whether it is a run, even one whose manifest is damaged, which can then be replaced."""
        with contextlib.suppress(LmloomError), self.reading(MANIFEST) as content:
            return "lmloom" in json.loads(content)
        return self.has(MANIFEST) and self.has(SPEC) and self.has(METRICS)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out, and first put right whatever a kill has left."""
        with locked_folder(self.path, f"another process is writing to {self.path}"):
            with self._writing():
                self._files.recover()
                kept = self.path / _KEPT
                if kept.is_dir() and not kept.is_symlink():
                    remove(kept / _DRAFT)
                    remove(kept / _DISCARDED)
            yield

    def replace(
        self,
        metadata: RunMetadata,
        history: Rows,
        name: str | None = None,
        contents: Contents | None = None,
    ) -> None:
        """Put a new run in place of any old one, with the checkpoint `name` if it has one yet."""
        with self._writing(), self._files.writing(as_set=True) as drafts:
            metadata.write(drafts, history)
            if name and contents:
                _write(drafts / name, contents)
        with self._writing():
            self._prune(0)

    def update(self, metadata: RunMetadata, history: Rows) -> None:
        """Rewrite all but the weights, for a run that goes on."""
        with self._writing(), self._files.writing() as drafts:
            metadata.write(drafts, history)

    def finish(self, metadata: RunMetadata) -> None:
        manifest = attrs.evolve(metadata.manifest, finished=True, rows=len(self.history()))
        with self._writing(), self._files.writing() as drafts:
            (drafts / MANIFEST).write_bytes(manifest.text().encode())

    def log(self, row: Mapping[str, Any]) -> None:
        with self._writing(), (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(serialize.json_line(row))

    def save(self, name: str, contents: Contents) -> None:
        """Write a checkpoint. Its frozen weights go into the base, unless that is there already."""
        with self._writing(), self._files.writing() as drafts:
            _write(drafts / name, contents, self.file(BASE) if self.has(BASE) else None)

    def keep_latest(self, step: int, most: int) -> None:
        """Copy the run to `checkpoints/step-N`, which opens as the run does now."""
        kept = self.path / _KEPT
        draft, target = kept / _DRAFT, kept / f"step-{step}"
        with self._writing():
            if kept.is_symlink():
                raise OSError(f"{kept} is a link")
            remove(draft)
            draft.mkdir(parents=True)
            for name in (MANIFEST, SPEC, TOKENIZER, METRICS):
                shutil.copyfile(self.path / name, draft / name)
            for name in filter(self.has, (LATEST, BASE)):
                try:  # A hard link is safe, as a run only ever replaces its weights.
                    os.link(self.path / name, draft / name)
                except OSError:
                    shutil.copyfile(self.path / name, draft / name)
            _discard(target)
            draft.rename(target)
            self._prune(most)

    def _prune(self, most: int) -> None:
        """Delete all but the last `most` of the earlier checkpoints."""
        kept = self.path / _KEPT
        if kept.is_symlink():
            return
        folders = [path for path in kept.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        folders.sort(key=lambda folder: int(folder.name.removeprefix("step-")), reverse=True)
        for folder in folders[most:]:
            _discard(folder)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot write to {self.path}: {error.strerror or error}."
            if os.path.isfile(self._files.find(LATEST)):
                message += " Its last checkpoint is whole."
            raise LmloomError(message) from None


def _discard(folder: Path) -> None:
    """Delete a folder after renaming it, so that a kill leaves no half of it under its name."""
    if os.path.lexists(folder):
        gone = folder.with_name(_DISCARDED)
        remove(gone)
        remove(folder.rename(gone))


def _write(path: Path, contents: Contents, base: Path | None = None) -> None:
    """Draft a checkpoint. Drafts move in the order of their names, so a new base comes first."""
    if contents.frozen and not base:
        base = path.with_name(BASE)
        contents.write_base(base)
    contents.write(path, base)


class FolderCheckpointer(Checkpointer):
    """Writes to a run's folder. A run that is replaced stays until the first new checkpoint."""

    def __init__(
        self, replica: Replica, run: RunFolder, metadata: RunMetadata, history: Rows
    ) -> None:
        super().__init__(replica)
        self.run, self.metadata, self.history = run, metadata, history
        self.folder, self.begun = run.path, False

    def start(self, *, resumed: bool) -> None:
        self.begun = resumed or not self.run.has_weights
        if resumed:
            self.run.update(self.metadata, self.history)
        elif self.begun:
            self.run.replace(self.metadata, self.history)

    def log(self, row: Mapping[str, Any]) -> None:
        if self.begun:
            self.run.log(row)

    def save_latest(self, state: Any) -> None:
        with self._contents(state) as contents:
            if self.begun:
                self.run.save(LATEST, contents)
            else:
                self.run.replace(self.metadata, self.history, LATEST, contents)
        self.begun = True
        step, keep = state["progress"][0], self.model.spec.train.keep
        if keep and step:
            self.run.keep_latest(step, keep)

    def save_best(self) -> None:
        with self._contents(None) as contents:
            self.run.save(BEST, contents)

    def finish(self) -> None:
        self.run.checkpoint(BEST).fill(self.model, spread=self.replica.spread)
        self.run.finish(self.metadata)

    def whereabouts(self) -> str:
        if not self.begun:
            return f"The earlier run in {self.run.path} is untouched."
        if self.run.has_weights:
            return f"The last good checkpoint is in {self.run.path}."
        return "No checkpoint had been saved yet."
