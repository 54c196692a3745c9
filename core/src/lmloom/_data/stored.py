"""One shard in the cache: NAME.bin has its values, and NAME.npz, which comes last, all else."""

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import filelock
import numpy as np

from lmloom._data.tokens import Ids, Shard, Stretch

DAMAGE = OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile


def write_arrays(path: Path, header: object, arrays: Mapping[str, Any]) -> None:
    """In one move. The format has checksums of its own."""
    with (draft := path.with_suffix(".draft")).open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    draft.replace(path)


def read_arrays(path: Path) -> tuple[Any, dict[str, Any]]:
    with path.open("rb") as file:
        arrays = dict(np.load(file))
    return json.loads(arrays.pop("header").tobytes()), arrays


@attrs.frozen
class StoredShard:
    path: Path

    @property
    def seal(self) -> Path:
        return self.path.with_suffix(".npz")

    @property
    def values(self) -> Path:
        """There is no such file if they lie in one of the user's."""
        return self.path.with_suffix(".bin")

    def lock(self, *, blocking: bool = True) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path.with_suffix(".lock"), blocking=blocking)

    def write(self, payload: Any, convert: Callable[[Any], Shard]) -> None:
        """Unless another process is at it, or has been."""
        with contextlib.suppress(filelock.Timeout), self.lock(blocking=False):
            if not self.seal.exists():
                self._write(convert(payload))

    def _write(self, shard: Shard) -> None:
        header: dict[str, Any] = {"totals": dict(shard.totals)}
        if isinstance(values := shard.values, Stretch):
            header["values"] = attrs.asdict(values)
        else:
            with self.values.open("wb") as file:
                file.write(values.data)
                file.flush()
                os.fsync(file.fileno())
            header["values"] = {"dtype": values.dtype.str, "offset": 0, "count": len(values)}
            header["checksum"] = zlib.crc32(values.data)
        write_arrays(self.seal, header, shard.columns)

    def is_whole(self) -> bool:
        try:
            checksum = read_arrays(self.seal)[0].get("checksum")
            return checksum is None or checksum == zlib.crc32(self.values.read_bytes())
        except DAMAGE:
            return False

    def stamp(self) -> list[int]:
        """It changes when either file does."""
        stats = (path.stat() for path in (self.seal, self.values) if path.exists())
        return [n for stat in stats for n in (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)]

    def open(self, header: Mapping[str, Any]) -> Shard:
        values = Stretch(**{"file": str(self.values), **header["values"]})
        return Shard(values, _Columns(self.seal), header["totals"])


@attrs.frozen
class _Columns(Mapping[str, Ids]):
    path: Path

    def __getitem__(self, name: str) -> Ids:
        with np.load(self.path) as arrays:
            column: Ids = arrays[name]
            return column

    def __iter__(self) -> Iterator[str]:
        return iter(read_arrays(self.path)[1])

    def __len__(self) -> int:
        return len(read_arrays(self.path)[1])
