"""The rows of Parquet and Arrow files, and of tables in memory, a few at a time."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lmloom._errors import LmloomError
from lmloom._interfaces.formats import PARQUET
from lmloom._interfaces.source import Source

_ROWS = 256  # at a time
_BUFFER = 2**20  # bytes. Without one, Parquet reads a whole group of rows at once.


def rows(source: Source) -> Iterator[object]:
    if source.table is not None and not hasattr(source.table, "__arrow_c_stream__"):
        yield from source.table
        return
    for columns in _checked(source):
        yield from (_Row(columns, index) for index in range(len(columns.batch)))


def _checked(source: Source) -> Iterator["_Columns"]:
    """Damage that went unnoticed could crash the process, or be trained on."""
    try:
        import pyarrow
    except ModuleNotFoundError:
        raise LmloomError(f"{source.name} needs pyarrow. Run: pip install pyarrow") from None
    done = 0
    try:
        with contextlib.ExitStack() as stack:
            for whole in _batches(source, stack):
                whole.validate(full=True)
                for start in range(0, len(whole), _ROWS):
                    yield _Columns(whole.slice(start, _ROWS))
                done += len(whole)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise LmloomError(f"cannot read {source.name} from row {done + 1:,}: {reason}") from None


def _batches(source: Source, stack: contextlib.ExitStack) -> Any:
    import pyarrow
    from pyarrow import ipc, parquet

    if source.table is not None:
        return stack.enter_context(pyarrow.RecordBatchReader.from_stream(source.table))
    start = (file := stack.enter_context(pyarrow.OSFile(source.name))).read(8)
    file.seek(0)
    if re.match(PARQUET, start):
        options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
        return parquet.ParquetFile(file, **options).iter_batches(_ROWS, use_threads=False)
    if start.startswith(b"ARROW1"):
        reader = ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return ipc.open_stream(file)


class _Columns(dict[str, list[Any]]):
    """A column becomes Python's values only if it is asked for."""

    def __init__(self, batch: Any) -> None:
        self.batch, self.places = batch, {name: i for i, name in enumerate(batch.schema.names)}

    def __missing__(self, name: str) -> list[Any]:
        return self.setdefault(name, self.batch.column(self.places[name]).to_pylist())


class _Row(Mapping[str, Any]):
    def __init__(self, columns: _Columns, index: int) -> None:
        self._columns, self._index = columns, index

    def __getitem__(self, name: str) -> Any:
        return self._columns[name][self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.places)

    def __len__(self) -> int:
        return len(self._columns.places)
