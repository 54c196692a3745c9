"""`lmloom cache`: what has been tokenised, the room that it takes, and the pruning of it."""

import collections
import contextlib
import datetime
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import filelock
import typer
from rich.filesize import decimal

import lmloom
from lmloom import cli
from lmloom_data.cache import IN_USE, INDEX
from lmloom_data.tokens import DAMAGE

Entry = dict[str, Any]
"""A tokenised split. Its "keys" are its own and those of its shards, which others may share."""


class Cache(lmloom.Command):
    """`lmloom cache` lists the tokenised splits, and with `--prune` removes those not in use."""

    def run(
        self,
        prune: Annotated[
            bool, typer.Option("--prune", help="Remove the entries that no run is using.")
        ] = False,
        keep_days: Annotated[
            float | None,
            typer.Option(metavar="N", min=0, help="Keep what was used in so many days."),
        ] = None,
        keep_gb: Annotated[
            float | None, typer.Option(metavar="N", min=0, help="Keep so much, of the latest used.")
        ] = None,
        as_json: cli.AsJson = False,
    ) -> None:
        """Show the token cache, or prune it."""
        is_limited = keep_days is not None or keep_gb is not None
        if is_limited and not prune:
            raise lmloom.LmloomError("--keep-days and --keep-gb go with --prune")
        found = before = Inventory()
        if prune:
            before.prune(keep_days, (keep_gb and keep_gb * 1e9) if is_limited else 0)
            found = Inventory()
        splits: list[dict[str, Any]] = [
            {name: entry[name] for name in ("split", "files", "tokenizer", "tokens", "in_use")}
            | {"bytes": found.size_of([entry]), "used": _shown(entry["used"])}
            for entry in found.entries
        ]
        freed, rest = before.size - found.size, found.size - found.size_of(found.entries)
        if as_json:
            cli.write_json(
                {"folder": found.folder, "bytes": found.size, "freed": freed, "splits": splits}
            )
            return
        rows = [["used", "size", "tokens", "tokenizer", "split", "files"]]
        for split in splits:
            used = "in use" if split["in_use"] else split["used"]
            names = (split[name] for name in ("tokenizer", "split", "files"))
            rows.append([used, decimal(split["bytes"]), f"{split['tokens']:,}", *names])
        if splits:
            cli.write_columns(rows)
        start = f"Freed {decimal(freed)}. " if prune else ""
        end = f", of which {decimal(rest)} are fingerprints and unused shards" if rest else ""
        cli.write(f"{start}{found.folder} holds {decimal(found.size)}{end}.\n")


class Inventory:
    """The `entries` of the cache, from the most recently used, and its `size` in bytes."""

    def __init__(self) -> None:
        self.folder = lmloom.cache_folder()
        self._paths = collections.defaultdict(list)
        for path in filter(Path.is_file, self.folder.glob("tokens/*")):
            self._paths[path.name.partition(".")[0]].append(path)
        self._sizes = {key: sum(map(_size, paths)) for key, paths in self._paths.items()}
        self._busy = {key for key, paths in self._paths.items() if any(map(_is_held, paths))}
        found = filter(None, map(self._entry, self.folder.glob(f"tokens/*{INDEX}")))
        self.entries = sorted(found, key=lambda entry: -entry["used"])
        self._scans = list(self.folder.glob("scans/*.npz"))
        self.size = sum(self._sizes.values()) + sum(map(_size, self._scans))

    def size_of(self, entries: Iterable[Entry]) -> int:
        return sum(self._sizes.get(key, 0) for key in _keys(entries))

    def _entry(self, index: Path) -> Entry | None:
        with contextlib.suppress(*DAMAGE):
            entry = json.loads(index.read_text())
            return {
                **{name: entry["about"][name] for name in ("split", "files", "tokenizer")},
                "tokens": sum(shard["totals"]["tokens"] for shard in entry["shards"]),
                "used": index.stat().st_mtime,
                "in_use": index.stem in self._busy,
                "keys": [index.stem, *(shard["key"] for shard in entry["shards"])],
            }
        return None

    def prune(self, days: float | None, most: float | None) -> None:
        """Keep what is in use, and then what was used within `days` and fits in `most` bytes.

        Shards that belong to no entry go, unless a process is at work on a new one.
        """
        if self._busy - _keys(self.entries):
            raise lmloom.LmloomError(
                "a run is tokenising, and may need any shard. Prune once it trains."
            )
        since = 0 if days is None else time.time() - days * 86_400
        most = float("inf") if most is None else most
        kept = [entry for entry in self.entries if entry["in_use"]]
        for entry in self.entries:
            if entry["used"] >= since and self.size_of([*kept, entry]) <= most:
                kept.append(entry)
        stale = [path for key in self._paths.keys() - _keys(kept) for path in self._paths[key]]
        room = most - self.size_of(kept)
        for scan in sorted(self._scans, key=lambda path: -path.stat().st_mtime):
            room -= _size(scan)
            if scan.stat().st_mtime < since or room < 0:
                stale += [scan, scan.with_suffix(".lock")]
        try:
            for path in sorted(stale, key=lambda path: path.suffix == ".bin"):  # Seals go first.
                path.unlink(missing_ok=True)
        except OSError as error:
            raise lmloom.LmloomError(f"cannot prune {self.folder}: {error.strerror}") from None


def _keys(entries: Iterable[Entry]) -> set[str]:
    return {key for entry in entries for key in entry["keys"]}


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.lstat().st_size
    return 0


def _is_held(path: Path) -> bool:
    if path.suffix != IN_USE:
        return False
    try:
        with filelock.FileLock(path, blocking=False):
            return False
    except OSError:  # It is held, or is another user's.
        return True


def _shown(moment: float) -> str:
    return f"{datetime.datetime.fromtimestamp(moment).astimezone():%Y-%m-%d %H:%M}"
