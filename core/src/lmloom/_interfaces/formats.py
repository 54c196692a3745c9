"""File formats: the compressions that lmloom unpacks, and the formats that a refusal can name."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from lmloom._errors import LmloomError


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
PARQUET, ARROW = rb"PAR1[\0-\x08\x15\x19]", rb"ARROW1\0|\xff{4}..\0\0"
NAME_A_COLUMN = "Set data.field to the column that holds the text."

_EXPORT = "Export its rows as JSON Lines, CSV or Parquet."
_UNPACK = "Unpack it first."
_FORMATS = [
    (rb"FEA1\0", "an old Feather file", _EXPORT),
    (rb"Obj\x01", "an Avro file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb"\x93NUMPY", "a NumPy array (.npy)", 'If it holds token ids, set data.type = "tokens".'),
    (rb"\x80[\x02-\x05]", "a Python pickle", _EXPORT),
    (rb"SQLite format 3\0", "an SQLite database", _EXPORT),
    (rb"PK\x03\x04.*xl/(work|_rels|theme)", "an Excel workbook (.xlsx)", _EXPORT),
    (rb"PK\x03\x04.*word/(document|_rels)", "a Word document (.docx)", "Save it as plain text."),
    (rb"PK\x03\x04.{26}mimetype", "an OpenDocument or EPUB file", "Save it as text or CSV."),
    (rb"\xd0\xcf\x11\xe0", "an old Excel or Word file", "Save it as text or CSV."),
    (rb"%PDF-\d\.\d\s*[\r\n%]", "a PDF file", "Extract its text first."),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{,8}\0", "an image", "Leave it out."),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb".{257}ustar(\0|  \0)", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
    *(
        (signature, f"compressed with {name}", f'Unpack it, or add "{suffix}" to its name.')
        for suffix, (name, signature, _) in COMPRESSIONS.items()
    ),
]
# UTF-16 without a BOM is often valid UTF-8, in which every other character is a control.
_WIDE = re.compile(rb"(.[\0-\x08]){4}|([\0-\x08].){4}", re.DOTALL)


def compression_suffix(start: bytes) -> str:
    """Tell the compression of a file that has no name by its first bytes, or give ""."""
    for suffix, compression in COMPRESSIONS.items():
        if re.match(compression.signature, start):
            return suffix
    return ""


def read_errors() -> tuple[type[Exception], ...]:
    """List the errors of a file that cannot be read, or is damaged."""
    return OSError, EOFError, zlib.error, lzma.LZMAError, _zstd().ZstdError


def refuse_unless_text(name: str, start: bytes, encoding: str) -> None:
    """Raise if the first bytes of a file show that it is not text in that encoding."""
    for signature, what in ((PARQUET, "a Parquet file"), (ARROW, "an Arrow file")):
        if re.match(signature, start, re.DOTALL):
            raise LmloomError(f"{name} is {what}, and not text. {NAME_A_COLUMN}")
    refuse_known_format(name, start)
    if encoding == "utf-8-sig" and name.lower().endswith(".bin") and b"\0" in start:
        raise LmloomError(f'{name} is not text. If it holds token ids, set data.type = "tokens".')
    if encoding == "utf-8-sig" and _WIDE.match(start):
        raise UnicodeError("it looks like UTF-16-LE or UTF-16-BE")


def refuse_known_format(name: str, start: bytes, shortest: int = 0) -> None:
    """Raise for a format that lmloom does not read, unless its mark has under `shortest` bytes."""
    for signature, what, advice in _FORMATS:
        match = re.match(signature, start, re.DOTALL)
        if match and match.end() >= shortest:
            raise LmloomError(f"{name} is {what}, which lmloom does not read. {advice}")
