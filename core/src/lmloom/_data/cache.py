"""Each split is tokenised once, and found again by its text and its tokenizer."""

import hashlib
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock

from lmloom._config.serialize import as_table, learned_state
from lmloom._data.chunks import Chunk
from lmloom._data.splits import Split
from lmloom._data.tokens import TokenFile, write_tokens
from lmloom._errors import LmloomError
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._registry.discovery import catalog
from lmloom._runtime.machine import cache_folder

_LAYOUT = 1  # Raise it whenever the same text and tokenizer would give other files.
_SEAL = "checksum"  # It is written last.


def cached_tokens(
    split: Split, tokenizer: Tokenizer, watch: Callable[[Split], Iterable[Chunk]] = Split.chunks
) -> TokenFile:
    """`watch` gives the split's chunks, and may show how far they have come."""
    root = cache_folder()
    folder = root / "tokens" / _key(split, tokenizer)
    try:
        if not _whole(folder):
            _write(folder, watch(split), tokenizer)
        return TokenFile(folder)
    except OSError as error:
        raise LmloomError(
            f"cannot write the token cache in {root}: {error.strerror}. "
            "Set LMLOOM_CACHE to a folder that has room."
        ) from None


def _write(folder: Path, chunks: Iterable[Chunk], tokenizer: Tokenizer) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if _whole(folder):  # Another run has just written it.
            return
        if (folder / _SEAL).exists():
            warnings.warn(f"the cache in {folder} is damaged, and is rebuilt", stacklevel=1)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            write_tokens(chunks, tokenizer, folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        (folder / _SEAL).write_bytes(_checksum(folder))


def _key(split: Split, tokenizer: Tokenizer) -> str:
    """Edited code shows in its plugin's source or, for a bare class, in the first chunk's ids."""
    entry = catalog().entry_for(type(tokenizer))
    source = entry and entry.plugin.source_hash
    probe = [int(symbol) for symbol in tokenizer.tokenize(next(split.chunks()).text)]
    identity = [as_table(tokenizer), learned_state(tokenizer), tokenizer.size, probe, source]
    return hashlib.sha256(repr([_LAYOUT, split.fingerprint, identity]).encode()).hexdigest()[:32]


def _whole(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _checksum(folder)
    except FileNotFoundError:
        return False


def _checksum(folder: Path) -> bytes:
    checksum = 0
    for path in sorted(set(folder.iterdir()) - {folder / _SEAL}):
        with path.open("rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return b"%d" % checksum
