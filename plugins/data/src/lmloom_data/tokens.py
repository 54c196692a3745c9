"""A tokenised split: shards of numbers in the cache, which read as one sequence.

Worker processes import this module, so it does without torch.
"""

import bisect
import collections
import contextlib
import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import filelock
import numpy as np
from numpy.typing import NDArray

import lmloom
from lmloom_data.documents import utf8

Ids = NDArray[np.integer]

DAMAGE = OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile
OVERHEAD = 64  # bytes of memory that even the shortest chunk costs
_GROUP = 500_000  # characters handed to the tokenizer at once


@attrs.frozen
class Stretch:
    """So many numbers in a file, from the byte `offset` on.

    They are read as they are asked for. A mapping would keep each page that it touched in memory.
    """

    file: str
    dtype: str
    offset: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> Ids:
        wanted = self.part(*span.indices(self.count)[:2])
        values = np.empty(len(wanted), self.dtype)
        try:
            with open(self.file, "rb") as file:
                file.seek(wanted.offset)
                if file.readinto(values.data) == values.nbytes:
                    return values
            reason = "it has been cut short"
        except OSError as error:
            reason = str(error.strerror)
        raise lmloom.LmloomError(f"cannot read the tokens in {self.file}: {reason}")

    def part(self, start: int, stop: int) -> "Stretch":
        offset = self.offset + start * np.dtype(self.dtype).itemsize
        return attrs.evolve(self, offset=offset, count=max(stop - start, 0))


class Shard(NamedTuple):
    """Some ids, and `columns` of which "symbols" and "counts" say how often each target occurs.

    For text, the column "ends" has the place after each document.
    """

    values: Ids | Stretch
    columns: Mapping[str, Ids]
    totals: Mapping[str, int]


def counted_targets(frequencies: Ids) -> dict[str, Ids]:
    return {"symbols": np.flatnonzero(frequencies), "counts": frequencies[frequencies > 0]}


def encoded(tokenizer: lmloom.Tokenizer, piece: tuple[list[str], list[bool], bool]) -> Shard:
    """Tokenise some chunks, given which end a document and whether they start inside a word."""
    texts, lasts, inside_word = piece
    dtype, groups = "<u2" if tokenizer.size <= 2**16 else "<u4", []
    lengths: list[int] = []
    for group in _groups(texts):
        symbols = list(tokenizer.tokenize_many(group))
        lengths += map(len, symbols)
        groups.append(_checked(itertools.chain.from_iterable(symbols), tokenizer).astype(dtype))
    ends = np.cumsum(lengths)[lasts]
    ids = np.insert(np.concatenate(groups), ends, tokenizer.eos)
    totals = {"tokens": len(ids), "documents": len(ends), "bytes": 0, "words": 0}
    for chunk, last in zip(texts, lasts, strict=True):  # Each EOS is one more word.
        totals["bytes"] += len(utf8(chunk))
        totals["words"] += len(chunk.split()) + last - (inside_word and not chunk[0].isspace())
        inside_word = is_open(chunk, last)
    columns = {"ends": (ends + np.arange(1, len(ends) + 1)).astype(np.int32)}
    return Shard(ids, columns | counted_targets(np.bincount(ids)), totals)


def is_open(text: str, last: bool) -> bool:
    """Whether a chunk ends inside a word."""
    return not last and not text[-1].isspace()


def _checked(symbols: Iterable[int], tokenizer: lmloom.Tokenizer) -> Ids:
    ids = np.fromiter(symbols, np.int64)
    if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.size:
        raise lmloom.LmloomError(
            f"{tokenizer} gave an id outside its vocabulary of {tokenizer.size}"
        )
    return ids


def _groups(texts: list[str]) -> Iterator[list[str]]:
    sizes = np.cumsum([len(text) + OVERHEAD for text in texts])
    edges = np.flatnonzero(np.diff(sizes // _GROUP)) + 1
    return (texts[start:stop] for start, stop in itertools.pairwise([0, *edges, len(texts)]))


def write_arrays(path: Path, header: object, arrays: Mapping[str, Any]) -> None:
    """Write a file in one move. The format has checksums of its own."""
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    draft.replace(path)


def read_arrays(path: Path) -> tuple[Any, dict[str, Any]]:
    with path.open("rb") as file:
        arrays = dict(np.load(file))
    return json.loads(arrays.pop("header").tobytes()), arrays


@attrs.frozen
class StoredShard:
    """A shard in the cache. Its `values` are written first, and its `seal` has all else."""

    path: Path

    @property
    def seal(self) -> Path:
        return self.path.with_suffix(".npz")

    @property
    def values(self) -> Path:
        """The file of its ids. There is none if they lie in one of the user's."""
        return self.path.with_suffix(".bin")

    def lock(self, *, blocking: bool = True) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path.with_suffix(".lock"), blocking=blocking)

    def write(self, payload: Any, convert: Callable[[Any], Shard]) -> None:
        """Convert a payload and write it, unless another process is at it or has been."""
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
        """Give numbers that change when either file does."""
        stats = (path.stat() for path in (self.seal, self.values) if path.exists())
        return [n for stat in stats for n in (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)]

    def column(self, name: str) -> Ids:
        with np.load(self.seal) as arrays:
            column: Ids = arrays[name]
            return column


def frequencies_in(shards: Iterable[StoredShard]) -> Ids:
    total = np.zeros(0, np.int64)
    for shard in shards:
        symbols = shard.column("symbols")
        total = np.pad(total, (0, max(symbols.max(initial=-1) + 1 - len(total), 0)))
        total[symbols] += shard.column("counts")
    return total


class Tokens:
    """The values of some shards, end to end. Of text, those are each document's ids and its EOS."""

    def __init__(
        self, shards: Sequence[StoredShard], headers: Sequence[Mapping[str, Any]], frequencies: Ids
    ) -> None:
        self.shards, self._frequencies = shards, frequencies
        self.totals: collections.Counter[str] = collections.Counter()
        self._values = []
        for shard, header in zip(shards, headers, strict=True):
            self.totals.update(header["totals"])
            self._values.append(Stretch(**{"file": str(shard.values), **header["values"]}))
        self._starts = [0, *itertools.accumulate(map(len, self._values))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> Ids:
        start, stop, _ = span.indices(len(self))
        first = bisect.bisect_right(self._starts, start) - 1
        parts = [
            self._values[i][max(start - self._starts[i], 0) : stop - self._starts[i]]
            for i in range(first, bisect.bisect_left(self._starts, stop))
        ]
        return parts[0] if len(parts) == 1 else _joined(parts)

    def ring(self, start: int, count: int) -> Ids:
        """Read so many values, which start again after the end."""
        first = self[start % len(self) : start % len(self) + count]
        rest = count - len(first)
        return np.concatenate([first, np.resize(self[:rest], rest)]) if rest else first

    def frequencies(self, size: int) -> Ids:
        """How often each of at least so many symbols is a target."""
        return np.pad(self._frequencies, (0, max(size - len(self._frequencies), 0)))

    def column(self, name: str) -> Ids:
        return _joined([shard.column(name) for shard in self.shards])

    def edges(self) -> Ids:
        """Document i is `tokens[edges[i] : edges[i + 1]]`. The last may lack its EOS."""
        starts = zip(self.shards, self._starts, strict=False)
        ends = (shard.column("ends").astype(np.int64) + start for shard, start in starts)
        edges = _joined([np.zeros(1, np.int64), *ends])
        return edges if edges[-1] == len(self) else np.append(edges, len(self))


def _joined(parts: Sequence[Ids]) -> Ids:
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)
