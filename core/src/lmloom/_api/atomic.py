"""Files that are replaced in one move, singly or as a set, so that a crash leaves old or new.

A set is written to a hidden folder, which one rename commits. Its files then move to their places,
the `key` file first. Until they all have, readers find them in the hidden folder.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

_DRAFTS, _COMMITTED = ".drafts", ".committed"


@attrs.frozen
class AtomicFolder:
    """`key` is in every set. The `optional` files go when a set that lacks them arrives."""

    path: Path
    key: str
    optional: Sequence[str]

    def find(self, name: str) -> Path:
        waiting = self.path / _COMMITTED
        is_new = not waiting.is_symlink() and any((waiting / n).exists() for n in (self.key, name))
        return (waiting if is_new else self.path) / name

    @contextlib.contextmanager
    def writing(self, *, as_set: bool = False) -> Iterator[Path]:
        """Yields an empty folder. What is written to it then takes the place of its namesakes."""
        remove(drafts := self.path / _DRAFTS)
        drafts.mkdir()
        try:
            yield drafts
            for file in sorted(drafts.iterdir()):
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    file.chmod(drafts.stat().st_mode & 0o666)  # safetensors ignores the umask.
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
                if not as_set:
                    file.replace(self.path / file.name)
            if as_set:
                drafts.rename(self.path / _COMMITTED)
                self.recover()
        finally:
            remove(drafts)

    def recover(self) -> None:
        """Finish moving a committed set, and clear away drafts. It needs the folder to itself."""
        waiting = self.path / _COMMITTED
        if waiting.is_dir() and not waiting.is_symlink():
            for name in self.optional if (waiting / self.key).exists() else ():
                (self.path / name).unlink(missing_ok=True)
            for file in sorted(waiting.iterdir(), key=lambda file: file.name != self.key):
                file.replace(self.path / file.name)
        remove(waiting)
        remove(self.path / _DRAFTS)


def remove(path: Path) -> None:
    """A link goes, and what it points at stays."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
