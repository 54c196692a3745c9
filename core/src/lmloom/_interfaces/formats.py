"""Files that are not text, known by their first bytes, so that a refusal can name them."""

import re

from lmloom._errors import LmloomError
from lmloom._interfaces.compression import COMPRESSIONS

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


def refuse_unless_text(name: str, start: bytes, encoding: str) -> None:
    for signature, what in ((PARQUET, "a Parquet file"), (ARROW, "an Arrow file")):
        if re.match(signature, start, re.DOTALL):
            raise LmloomError(f"{name} is {what}, and not text. {NAME_A_COLUMN}")
    refuse_known_format(name, start)
    if encoding == "utf-8-sig" and name.lower().endswith(".bin") and b"\0" in start:
        raise LmloomError(f'{name} is not text. If it holds token ids, set data.type = "tokens".')
    if encoding == "utf-8-sig" and _WIDE.match(start):
        raise UnicodeError("it looks like UTF-16-LE or UTF-16-BE")


def refuse_known_format(name: str, start: bytes, shortest: int = 0) -> None:
    """A signature of fewer than `shortest` bytes is taken for chance."""
    for signature, what, advice in _FORMATS:
        if (match := re.match(signature, start, re.DOTALL)) and match.end() >= shortest:
            raise LmloomError(f"{name} is {what}, which lmloom does not read. {advice}")
