"""What several commands take: shared arguments, and texts from a file or standard input."""

import atexit
import itertools
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

import lmloom
from lmloom._errors import LmloomError
from lmloom._interfaces.source import COMPRESSIONS, Source, compression_suffix
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog
from lmloom._toml import LARGEST

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help='A run folder, or a source such as "hf:NAME".')
]
Device = Annotated[
    str, typer.Option(metavar="NAME", help='A torch device; "auto" takes CUDA, MPS, then the CPU.')
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one value of the spec; repeatable."),
]
Texts = Annotated[
    list[str] | None, typer.Argument(metavar="[TEXT]...", help="The texts, if there is no --input.")
]
InputFile = Annotated[
    str | None,
    typer.Option(
        "--input", metavar="FILE", help='UTF-8, a text per line or record; "-" is standard input.'
    ),
]
InputSettings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="data.field=KEY", help="Where FILE's records have the text."),
]
Weights = Annotated[
    Literal["auto", "float32", "bfloat16", "int8"],
    typer.Option(help='How matrices are held. "auto" takes 16 bits only where no value changes.'),
]

MaxTokens = Annotated[int, typer.Option(help="The most tokens to generate.")]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="Stop at this text; repeatable.")
]
Temperature = Annotated[
    float | None, typer.Option(help="Divides the logits: 1 by default, 0 is greedy.")
]
TopK = Annotated[int | None, typer.Option(help="Sample from the k likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the likeliest tokens that sum to p.")]
MinP = Annotated[
    float | None, typer.Option(help="Drop tokens below this share of the top probability.")
]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, makes the tokens so far less likely.")
]
Seed = Annotated[int | None, typer.Option(help="Makes the sample repeatable.")]
Decoder = Annotated[str, typer.Option(metavar="NAME", help="The decoding method, such as beam.")]
Draft = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL", help='A smaller model, or a drafter such as "lookup", for speed.'
    ),
]
JsonSchema = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write only JSON that fits this schema.")
]
Regex = Annotated[
    str | None, typer.Option(metavar="PATTERN", help="Write only text that matches this in full.")
]


def constraint(json_schema: Path | None, regex: str | None) -> dict[str, str]:
    """The option of `generate` that --json-schema or --regex stands for, if either is given."""
    if json_schema is None:
        return {} if regex is None else {"regex": regex}
    if regex is not None:
        raise LmloomError("give either --json-schema or --regex")
    with Source(str(as_file(json_schema))).open() as file:
        text = file.read(LARGEST + 1)
    if len(text) > LARGEST:
        raise LmloomError(f"{json_schema} is too long for a schema")
    return {"json_schema": text}


# Texts


_AT_ONCE = 1024
_TABLES = (".csv", ".tsv")
_JSON_LINE = re.compile(r'[\s\[]*({\s*"[^"]*"\s*:|[\[{]\s*$)')

T = TypeVar("T")


class _StandardInput(Source):
    """Standard input, which can be read only once and is read as it comes."""

    def _bytes(self) -> Any:
        pipe = open(0, "rb", closefd=False)  # noqa: SIM115
        packed = COMPRESSIONS.get(compression_suffix(pipe.peek()))
        return packed.open(pipe) if packed else pipe


def in_groups(items: Iterator[T]) -> Iterator[list[T]]:
    """Group items into lists: enough for good batches, and few enough to fit in memory."""
    return iter(lambda: list(itertools.islice(items, _AT_ONCE)), [])


def as_file(name: Path) -> Path:
    """Copy "-" or a pipe to a file that lasts until exit, so that it can be read more than once."""
    if name != Path("-") and not name.is_fifo():
        return name
    copy = Path(tempfile.mkdtemp(), "standard input")
    atexit.register(shutil.rmtree, copy.parent, ignore_errors=True)
    with (
        copy.open("wb") as file,
        sys.stdin.buffer if name == Path("-") else name.open("rb") as pipe,
    ):
        shutil.copyfileobj(pipe, file)
    with copy.open("rb") as start:
        suffix = compression_suffix(start.read(16))
    return copy.rename(f"{copy}{suffix}")


def read_texts(arguments: list[str], file: str | None, field: str | None = None) -> Iterator[str]:
    """The arguments, or the lines of a file, or the `field` of each of its records.

    With no `field` the default reader looks for the text. With "", records are read as lines.
    """
    if bool(arguments) == (file is not None):
        raise LmloomError("give either TEXT or --input FILE")
    if file is None:
        return iter(arguments)
    if field:
        return _fields(file, field)
    source = _StandardInput("standard input") if file == "-" else Source(file)
    if field is None:
        return _detected(source) if file != "-" and Path(file).is_file() else _piped(source)
    return source.lines()


def has_field(file: str, field: str) -> bool:
    """Whether it is a file of records with that key. Plain lines may start with any word."""
    having = [field] if Source(file).suffix in _TABLES else []
    return field.casefold() in lmloom.column_names(Source(file), having=having)


def _fields(file: str, field: str) -> Iterator[str]:
    source = Source(str(as_file(Path(file))))
    for record in lmloom.records(source, columns={field: "data.field"}, empty_rows=True):
        yield record.text(field)


def _detected(source: Source) -> Iterator[str]:
    rows = _records_in(source)
    yield from source.lines() if rows is None else (text for (text,) in rows)


def _piped(source: Source) -> Iterator[str]:
    """Yield the lines of a pipe, unless its first two show that it holds records."""
    lines = source.lines()
    start: list[str] = []
    for line in lines:
        start.append(line)
        if line.strip() and any(map(str.strip, start[:-1])):
            break
    text = "\n".join(start).strip()
    if _JSON_LINE.match(text.partition("\n")[0]) or _records_in(Source(source.name, text)):
        raise LmloomError(
            f"{source.name} holds records. Name the key or the column of the text with "
            '--set data.field=KEY, or keep the lines with data.field="".'
        )
    yield from itertools.chain(start, lines)


def _records_in(source: Source) -> Iterator[tuple[str, ...]] | None:
    if not catalog().matches("data", DEFAULT):
        return None
    reader: Any = catalog().find("data", DEFAULT).load()
    rows: Iterator[tuple[str, ...]] | None = reader(train={"text": []}).inputs(source)
    return rows
