"""Files that are unpacked as they are read, known by the ends of their names."""

import bz2
import gzip
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple


class Compression(NamedTuple):
    name: str
    signature: bytes
    open: Callable[..., Any]


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def _open_zstd(file: str | BinaryIO) -> Any:
    """Large dumps are packed with a longer window than zstd accepts by default."""
    return _zstd().open(file, options={_zstd().DecompressionParameter.window_log_max: 31})


COMPRESSIONS = {
    ".gz": Compression("gzip", rb"\x1f\x8b", gzip.open),
    ".zst": Compression("zstd", rb"\x28\xb5\x2f\xfd", _open_zstd),
    ".xz": Compression("xz", rb"\xfd7zXZ\0", lzma.open),
    ".bz2": Compression("bzip2", rb"BZh[1-9]1AY&SY", bz2.open),
}


def suffix_in(name: str) -> str:
    """As the name spells it, or "" if it is not that of a compressed file."""
    suffix = os.path.splitext(name)[1]
    return suffix if suffix.lower() in COMPRESSIONS else ""


def suffix_for(start: bytes) -> str:
    """For a file that has no name, by its first bytes."""
    return next((key for key, each in COMPRESSIONS.items() if re.match(each.signature, start)), "")


def errors() -> tuple[type[Exception], ...]:
    """Those of a file that cannot be read, or is damaged."""
    loaded = (sys.modules.get(f"{package}.zstd") for package in ("compression", "backports"))
    own = [module.ZstdError for module in loaded if module]
    return OSError, EOFError, zlib.error, lzma.LZMAError, *own
