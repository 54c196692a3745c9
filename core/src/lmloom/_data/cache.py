"""The token cache. A shard is found again by its content, and a split by an index of its shards.

So a corpus that has grown, a run that was killed and a second process all need only the shards
that are missing. Each is written under a lock of its own, by whichever process comes to it first.
"""

import contextlib
import hashlib
import json
import os
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import filelock
import numpy as np

from lmloom._data.stored import DAMAGE, StoredShard, read_arrays
from lmloom._data.tokens import Shard, Tokens, frequencies_in
from lmloom._data.workers import spread
from lmloom._errors import LmloomError
from lmloom._runtime.console import Console
from lmloom._runtime.devices import cache_folder

PIECE = 2**23  # bytes of text, about
INDEX, IN_USE = ".json", ".use"

_LAYOUT = 2  # Raise it whenever the same text and tokenizer would give other files.


def key_of(*facts: object) -> str:
    return hashlib.sha256(ascii([_LAYOUT, facts]).encode()).hexdigest()[:32]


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
    files: str
    tokenizer: str
    size: int
    pieces: Callable[[], Iterable[Piece]]
    convert: Callable[[Any], Shard]


def cached(job: Job, console: Console, scratch: Path | None = None) -> Tokens:
    """With `scratch`, any work is done there, and the cache is only read."""
    root = cache_folder().absolute() / "tokens"
    index = (root / job.key).with_suffix(INDEX)
    if scratch and _opened(index) is None:
        index = scratch / index.name
    try:
        index.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # A cache that cannot be written is not pruned.
                stack.enter_context(_in_use(index))
                os.utime(index)
            while (tokens := _opened(index)) is None:
                _write_index(index, job, _stored(job, index.parent, console))
            weakref.finalize(tokens, stack.pop_all().close)
            return tokens
    except OSError as error:
        raise LmloomError(
            f"cannot write the token cache in {scratch or root.parent}: {error.strerror}. "
            "Set LMLOOM_CACHE to a folder that has room."
        ) from None


@contextlib.contextmanager
def _in_use(index: Path) -> Iterator[None]:
    mark = index.with_suffix(f".{uuid.uuid4().hex}{IN_USE}")
    with filelock.FileLock(mark, thread_local=False):
        yield
    with contextlib.suppress(OSError):
        mark.unlink()


def _opened(index: Path) -> Tokens | None:
    """No shard is read. One that has been touched since shows in its stamp."""
    with contextlib.suppress(*DAMAGE):
        entry = json.loads(index.read_text())
        if entry.pop("checksum") == key_of(entry):
            shards = [(StoredShard(index.parent / each["key"]), each) for each in entry["shards"]]
            if all(shard.stamp() == each["stamp"] for shard, each in shards):
                frequencies = np.array(entry["frequencies"], np.int64)
                return Tokens([shard.open(each) for shard, each in shards], frequencies)
    return None


def _write_index(index: Path, job: Job, shards: list[StoredShard]) -> None:
    headers = [read_arrays(shard.seal)[0] for shard in shards]
    pairs = list(zip(shards, headers, strict=True))
    entry = {
        "about": {"split": job.split, "files": job.files, "tokenizer": job.tokenizer},
        "shards": [header | {"key": s.path.name, "stamp": s.stamp()} for s, header in pairs],
        "frequencies": frequencies_in(shard.open(header) for shard, header in pairs).tolist(),
    }
    draft = index.with_suffix(f".{uuid.uuid4().hex}.draft")
    draft.write_text(json.dumps(entry | {"checksum": key_of(entry)}))
    draft.replace(index)


def _stored(job: Job, root: Path, console: Console) -> list[StoredShard]:
    """There is another pass only if a process died with a shard in hand."""
    shards: list[StoredShard] = []

    def missing() -> Iterator[tuple[StoredShard, Any]]:
        shards.clear()
        done = 0
        with console.bar(f"tokenising {job.split}", job.size) as on_progress:
            for piece in job.pieces():
                shards.append(shard := StoredShard(root / piece.key))
                if shard.seal.exists() and not shard.is_whole():
                    warnings.warn(f"{shard.seal} is damaged, and is rebuilt", stacklevel=1)
                    shard.seal.unlink(missing_ok=True)
                if not shard.seal.exists():
                    yield shard, piece.payload
                on_progress(min(done := done + piece.size, job.size))

    while True:
        with contextlib.closing(missing()) as tasks:  # type: ignore[type-var]
            spread(StoredShard.write, job.convert, tasks, worthwhile=job.size > 2 * PIECE)
        for shard in shards:
            if not shard.seal.exists():
                with shard.lock():
                    pass
        if all(shard.seal.exists() for shard in shards):
            return shards
