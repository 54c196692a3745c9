"""Folders that one process writes at a time, and files that a crash leaves either old or new.

A set of files is written to a hidden folder, which one rename commits. The files then move to their
places, the `key` file first. Until they all have, readers find them in the hidden folder.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import filelock

from lmloom._errors import LmloomError

_DRAFTS, _COMMITTED = ".drafts", ".committed"


@contextlib.contextmanager
def locked_folder(folder: Path, busy: str) -> Iterator[None]:
    """Make a folder if need be, and hold the lock of its file `.lock` for the length of the block.

    If another writer holds that lock, this raises an `LmloomError` with the message `busy`.
    """
    lock = folder / ".lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if lock.is_symlink():
            lock.unlink()
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise LmloomError(busy) from None
    except OSError as error:
        raise LmloomError(f"cannot write to {folder}: {error.strerror or error}") from None
    with held:
        yield


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield the path of a draft to write, which replaces `path` in one move if the block succeeds.

    A kill leaves the old file or the new one. An `OSError` becomes an `LmloomError`.
    """
    try:
        with tempfile.TemporaryDirectory(prefix=".lmloom-", dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            yield draft
            _flush(draft)
            draft.replace(path)
    except OSError as error:
        raise LmloomError(f"cannot write {path}: {error.strerror or error}") from None


@attrs.frozen
class AtomicFolder:
    """A folder whose files are replaced singly or as a set, by a writer that holds its lock.

    `key` is in every set. The `optional` files go when a set that lacks them arrives.
    """

    path: Path
    key: str
    optional: Sequence[str]

    def find(self, name: str) -> Path:
        """Return where the newest committed version of a file lies."""
        waiting = self.path / _COMMITTED
        is_new = not waiting.is_symlink() and any((waiting / n).exists() for n in (self.key, name))
        return (waiting if is_new else self.path) / name

    @contextlib.contextmanager
    def writing(self, *, as_set: bool = False) -> Iterator[Path]:
        """Yield an empty folder. What is written to it then takes the place of its namesakes."""
        drafts = self.path / _DRAFTS
        remove(drafts)
        drafts.mkdir()
        try:
            yield drafts
            for file in sorted(drafts.iterdir()):
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    file.chmod(drafts.stat().st_mode & 0o666)  # safetensors ignores the umask.
                _flush(file)
                if not as_set:
                    file.replace(self.path / file.name)
            if as_set:
                drafts.rename(self.path / _COMMITTED)
                self.recover()
        finally:
            remove(drafts)

    def recover(self) -> None:
        """Finish moving a committed set, and clear away drafts."""
        waiting = self.path / _COMMITTED
        if waiting.is_dir() and not waiting.is_symlink():
            if (waiting / self.key).exists():
                for name in self.optional:
                    (self.path / name).unlink(missing_ok=True)
            for file in sorted(waiting.iterdir(), key=lambda file: file.name != self.key):
                file.replace(self.path / file.name)
        remove(waiting)
        remove(self.path / _DRAFTS)


def _flush(file: Path) -> None:
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def remove(path: Path) -> None:
    """Delete a file, a folder or a link, but never what a link points at."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
