"""What the cache holds, and the pruning of it."""

import collections
import contextlib
import json
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import attrs
import filelock

from lmloom._data.cache import IN_USE, INDEX
from lmloom._data.stored import DAMAGE
from lmloom._errors import LmloomError
from lmloom._runtime.devices import cache_folder


@attrs.frozen(kw_only=True)
class Entry:
    """A tokenised split. `keys` are its own and those of its shards, which others may share."""

    split: str
    files: str
    tokenizer: str
    tokens: int
    used: float
    in_use: bool
    keys: frozenset[str]


class Inventory:
    """The `entries`, from the most recently used, and the `sizes` in bytes under every key."""

    def __init__(self) -> None:
        self.folder = cache_folder()
        self._paths = collections.defaultdict(list)
        for path in self.folder.glob("tokens/*"):
            self._paths[path.name.partition(".")[0]].append(path)
        self.sizes = {key: sum(map(_size, paths)) for key, paths in self._paths.items()}
        self._busy = {key for key, paths in self._paths.items() if any(map(_is_held, paths))}
        found = filter(None, map(self._entry, self.folder.glob(f"tokens/*{INDEX}")))
        self.entries = sorted(found, key=lambda entry: -entry.used)
        self._scans = list(self.folder.glob("scans/*.npz"))
        self.size = sum(self.sizes.values()) + sum(map(_size, self._scans))

    def size_of(self, entries: Iterable[Entry]) -> int:
        return sum(self.sizes.get(key, 0) for key in _keys(entries))

    def _entry(self, index: Path) -> Entry | None:
        with contextlib.suppress(*DAMAGE):
            entry = json.loads(index.read_text())
            return Entry(
                **entry["about"],
                tokens=sum(shard["totals"]["tokens"] for shard in entry["shards"]),
                used=index.stat().st_mtime,
                in_use=index.stem in self._busy,
                keys=frozenset([index.stem, *(shard["key"] for shard in entry["shards"])]),
            )
        return None

    def prune(self, days: float | None, most: float | None) -> None:
        """Keep what is in use, and then what was used within `days` and fits in `most` bytes.

        Shards that belong to no entry go, unless a process is at work on a new one.
        """
        since = 0 if days is None else time.time() - days * 86_400
        kept = [entry for entry in self.entries if entry.in_use]
        for entry in self.entries:
            if entry.used >= since and (most is None or self.size_of([*kept, entry]) <= most):
                kept.append(entry)
        if self._busy - _keys(self.entries):
            raise LmloomError("a run is tokenising, and may need any shard. Prune once it trains.")
        room = None if most is None else most - self.size_of(kept)
        stale = [p for key in self._paths.keys() - _keys(kept) for p in self._paths[key]]
        for scan in sorted(self._scans, key=lambda path: -path.stat().st_mtime):
            if scan.stat().st_mtime < since or (
                room is not None and (room := room - _size(scan)) < 0
            ):
                stale += [scan, scan.with_suffix(".lock")]
        try:
            for path in sorted(stale, key=lambda path: path.suffix == ".bin"):  # Seals go first.
                shutil.rmtree(path) if _is_folder(path) else path.unlink(missing_ok=True)
        except OSError as error:
            raise LmloomError(f"cannot prune {self.folder}: {error.strerror}") from None


def _keys(entries: Iterable[Entry]) -> set[str]:
    return {key for entry in entries for key in entry.keys}


def _is_folder(path: Path) -> bool:
    """lmloom 0.1 had one for each split."""
    return path.is_dir() and not path.is_symlink()


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(map(_size, path.iterdir())) if _is_folder(path) else path.lstat().st_size
    return 0


def _is_held(path: Path) -> bool:
    if path.suffix != IN_USE:
        return False
    try:
        with filelock.FileLock(path, blocking=False):
            return False
    except OSError:  # It is held, or is another user's.
        return True
