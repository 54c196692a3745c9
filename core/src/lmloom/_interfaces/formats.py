"""Files that are not text, known by their first bytes, so that a refusal can name them."""

import re

from lmloom._errors import LmloomError

GZIP = b"\x1f\x8b"

_EXPORT = "Export its rows as JSON Lines or CSV."
_UNPACK = "Unpack it first."
_FORMATS = [
    (rb"PAR1[\0-\x08\x15\x19]", "a Parquet file", _EXPORT),
    (rb"ARROW1\0|FEA1\0|\xff{4}..\0\0", "an Arrow file", _EXPORT),
    (rb"Obj\x01", "an Avro file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb"\x93NUMPY", "a NumPy array (.npy)", _EXPORT),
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
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"\xfd7zXZ\0", "compressed with xz", _UNPACK),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2 (.bz2)", _UNPACK),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
    (GZIP, "compressed with gzip", 'Unpack it, or add ".gz" to its name.'),
]
# UTF-16 without a BOM is often valid UTF-8, in which every other character is a control.
_WIDE = re.compile(rb"(.[\0-\x08]){4}|([\0-\x08].){4}", re.DOTALL)


def refuse_unless_text(name: str, start: bytes, encoding: str) -> None:
    for signature, what, advice in _FORMATS:
        if re.match(signature, start, re.DOTALL):
            raise LmloomError(f"{name} is {what}, which lmloom does not read. {advice}")
    if encoding == "utf-8-sig" and _WIDE.match(start):
        raise UnicodeError("it looks like UTF-16-LE or UTF-16-BE")
