"""The cache: tokens, what long passes have found, and lists that are too long for the memory.

A shard of tokens is found again by its content, and a split by an index of its shards. So a corpus
that has grown, a run that was killed and a second process all need only the shards that are
missing. Each is written under a lock of its own, by whichever process comes to it first.
"""

import array
import contextlib
import hashlib
import itertools
import json
import os
import pickle
import shutil
import tempfile
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import attrs
import filelock
import numpy as np

import lmloom
from lmloom_data.tokens import (
    DAMAGE,
    Shard,
    StoredShard,
    Tokens,
    frequencies_in,
    read_arrays,
    write_arrays,
)
from lmloom_data.workers import spread

T = TypeVar("T")

Memo = tuple[Any, dict[str, Any]]
"""What JSON can hold, and arrays by name."""

PIECE = 2**23  # bytes of text in a shard, about
INDEX, IN_USE = ".json", ".use"
IN_MEMORY = 10_000  # items of a list

_SMALL = 2**20  # bytes of files, which are as soon read again
_COARSEST_CLOCK = 2  # seconds, of a file system
_LAYOUT = 3  # Raise it whenever the same text and tokenizer would give other files.


def key_of(*facts: object) -> str:
    return hashlib.sha256(ascii([_LAYOUT, facts]).encode()).hexdigest()[:32]


def no_room(what: str, error: OSError) -> lmloom.LmloomError:
    return lmloom.LmloomError(
        f"cannot keep {what} in {lmloom.cache_folder()}: {error.strerror}. "
        "Set LMLOOM_CACHE to a folder that has room."
    )


# Tokens


class Piece(NamedTuple):
    """What becomes one shard. The `key` stands for all that decides what that holds."""

    key: str
    size: int
    payload: Any


@attrs.frozen(kw_only=True)
class Job:
    """How to make the tokens of a split. The sizes of its `pieces` come to about `size` bytes."""

    key: str
    split: str
    files: lmloom.Files
    tokenizer: lmloom.Tokenizer
    size: int
    pieces: Callable[[], Iterable[Piece]]
    convert: Callable[[Any], Shard]


def cached(job: Job, console: lmloom.Console, *, lasting: bool = True) -> Tokens:
    """Open a job's tokens, and make any that are missing.

    Unless they are to be `lasting`, new ones go to a temporary folder, which goes when they do.
    """
    index = (lmloom.cache_folder().absolute() / "tokens" / job.key).with_suffix(INDEX)
    try:
        with contextlib.ExitStack() as stack:
            if not lasting and _opened(index) is None:
                index = Path(tempfile.mkdtemp(), index.name)
                stack.callback(shutil.rmtree, index.parent, ignore_errors=True)
            index.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # A cache that cannot be written is not pruned.
                stack.enter_context(_in_use(index))
                os.utime(index)
            while (tokens := _opened(index)) is None:
                _write_index(index, job, _stored(job, index.parent, console))
            weakref.finalize(tokens, stack.pop_all().close)
            return tokens
    except OSError as error:
        raise no_room("the token cache", error) from None


@contextlib.contextmanager
def _in_use(index: Path) -> Iterator[None]:
    mark = index.with_suffix(f".{uuid.uuid4().hex}{IN_USE}")
    with filelock.FileLock(mark, thread_local=False):
        yield
    with contextlib.suppress(OSError):
        mark.unlink()


def _opened(index: Path) -> Tokens | None:
    """Open an index without reading a shard. One that has been touched since shows in its stamp."""
    with contextlib.suppress(*DAMAGE):
        entry = json.loads(index.read_text())
        if entry.pop("checksum") == key_of(entry):
            headers = entry["shards"]
            shards = [StoredShard(index.parent / header["key"]) for header in headers]
            if [shard.stamp() for shard in shards] == [header["stamp"] for header in headers]:
                return Tokens(shards, headers, np.array(entry["frequencies"], np.int64))
    return None


def _write_index(index: Path, job: Job, shards: list[StoredShard]) -> None:
    table = lmloom.as_table(job.tokenizer)
    tokenizer = f"{table.get('name', table['type'])}, a vocabulary of {job.tokenizer.size:,}"
    entry = {
        "about": {"split": job.split, "files": str(job.files), "tokenizer": tokenizer},
        "shards": [
            read_arrays(shard.seal)[0] | {"key": shard.path.name, "stamp": shard.stamp()}
            for shard in shards
        ],
        "frequencies": frequencies_in(shards).tolist(),
    }
    draft = index.with_suffix(f".{uuid.uuid4().hex}.draft")
    draft.write_text(json.dumps(entry | {"checksum": key_of(entry)}))
    draft.replace(index)


def _stored(job: Job, root: Path, console: lmloom.Console) -> list[StoredShard]:
    """Write the missing shards. There is another pass only if a process died with one in hand."""
    shards: list[StoredShard] = []

    def missing() -> Iterator[tuple[StoredShard, Any]]:
        shards.clear()
        done = 0
        with console.bar(f"tokenising {job.split}", job.size) as on_progress:
            for piece in job.pieces():
                shard = StoredShard(root / piece.key)
                shards.append(shard)
                if shard.seal.exists() and not shard.is_whole():
                    warnings.warn(f"{shard.seal} is damaged, and is rebuilt", stacklevel=1)
                    shard.seal.unlink(missing_ok=True)
                if not shard.seal.exists():
                    yield shard, piece.payload
                done += piece.size
                on_progress(min(done, job.size))

    while True:
        with contextlib.closing(missing()) as tasks:  # type: ignore[type-var]
            spread(StoredShard.write, job.convert, tasks, worthwhile=job.size > 2 * PIECE)
        for shard in shards:
            if not shard.seal.exists():
                with shard.lock():  # Wait for whichever process is writing it.
                    pass
        if all(shard.seal.exists() for shard in shards):
            return shards


# What a pass over large files has found


def size_on_disk(sources: Iterable[lmloom.Source]) -> int:
    with contextlib.suppress(OSError):
        return sum(os.path.getsize(source.name) for source in filter(_is_file, sources))
    return 0


def _is_file(source: lmloom.Source) -> bool:
    return source.text is None and source.table is None


def lasting_stamps(sources: list[lmloom.Source]) -> list[tuple[object, ...]] | None:
    """Give what changes whenever some files do.

    Returns None for small files, for text in memory, and if a new edit might not show.
    """
    if size_on_disk(sources) <= _SMALL or not all(map(_is_file, sources)):
        return None
    with contextlib.suppress(OSError):
        stats = {source.name: os.stat(source.name) for source in sources}
        changed = max(max(stat.st_mtime, stat.st_ctime) for stat in stats.values())
        if time.time() - changed > _COARSEST_CLOCK:
            return [
                (name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                for name, stat in stats.items()
            ]
    return None


def remembered(question: object, answer: Callable[[], Memo]) -> Memo:
    """Answer a question once, and give the answer and its warnings again ever after.

    With no `question` nothing is kept. Of several processes, one works and the others wait.
    """
    if not question:
        return answer()
    path = (lmloom.cache_folder() / "scans" / key_of(question)).with_suffix(".npz")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
            os.utime(path)
        try:
            (facts, said), arrays = read_arrays(path)
        except DAMAGE:
            with warnings.catch_warnings(record=True, action="default") as caught:
                facts, arrays = answer()
            said = [str(warning.message) for warning in caught if warning.category is UserWarning]
            with contextlib.suppress(OSError):
                write_arrays(path, [facts, said], arrays)
    for message in said:
        warnings.warn(message, stacklevel=1)
    return facts, arrays


# Long lists


def spooled(items: Iterable[T], block: int = 256) -> Sequence[T]:
    """A list or, of many, a sequence on disk that is read a `block` at a time."""
    rest = iter(items)
    first = list(itertools.islice(rest, IN_MEMORY + 1))
    return Spool(itertools.chain(first, rest), block) if len(first) > IN_MEMORY else first


class Spool(Sequence[T]):
    """A list in a file that has no name, so nothing else can change it, and it goes at exit."""

    def __init__(self, items: Iterator[T], block: int) -> None:
        self._file, self._lock, self._block = nameless_file(), threading.Lock(), block
        self._offsets, self._length = array.array("q", [0]), 0
        self._latest: tuple[int, list[T]] = -1, []
        weakref.finalize(self, self._file.close)
        while some := list(itertools.islice(items, block)):
            try:
                self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(some)))
                self._file.flush()
            except OSError as error:
                raise no_room("the examples", error) from None
            self._length += len(some)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(map(self._read, range(len(self._offsets) - 1)))

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        number, place = divmod(chosen, self._block)
        latest = self._latest  # Another thread may replace it.
        if latest[0] != number:
            latest = self._latest = number, self._read(number)
        return latest[1][place]

    def _read(self, number: int) -> list[T]:
        with self._lock:
            self._file.seek(self._offsets[number])
            block: list[T] = pickle.load(self._file)
            return block


def nameless_file() -> IO[bytes]:
    """Open a temporary file in the cache's folder, as the usual one is often in memory."""
    with contextlib.suppress(OSError):
        lmloom.cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=lmloom.cache_folder())
    return tempfile.TemporaryFile()
