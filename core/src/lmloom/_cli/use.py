"""The commands that start from a model."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
import typer

import lmloom
from lmloom._cli.options import AsJson, Device, ModelName
from lmloom._cli.output import write, write_figures, write_json
from lmloom._errors import LmloomError
from lmloom._registry.catalog import DEFAULT
from lmloom._spec.layers import parse_overrides

InputFile = Annotated[
    str | None,
    typer.Option("--input", metavar="FILE", help='UTF-8, a text per line; "-" is standard input.'),
]

_LINES_AT_ONCE = 1024


def evaluate(
    model: ModelName,
    file: Annotated[Path | None, typer.Argument(help="By default, a split of the run.")] = None,
    split: Annotated[
        Literal["validation", "test"] | None, typer.Option(help="Which split.")
    ] = None,
    stride: Annotated[int | None, typer.Option(help="Tokens from one window to the next.")] = None,
    context: Annotated[int | None, typer.Option(help="Tokens in one window.")] = None,
    pseudo: Annotated[
        bool, typer.Option("--pseudo-perplexity", help="Of a masked model; slow.")
    ] = False,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure a model on held-out text."""
    if file and split:
        raise LmloomError("give a FILE or --split, not both")
    figures = lmloom.load(model, device=device).evaluate(
        file,
        split=split or "validation",
        stride=stride,
        context=context,
        pseudo_perplexity=pseudo,
        progress=True,
    )
    (write_json if as_json else write_figures)(figures)


def score(
    model: ModelName,
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...")] = None,
    input_file: InputFile = None,
    given: Annotated[str, typer.Option(metavar="CONTEXT", help="Comes first, unscored.")] = "",
    no_eos: Annotated[bool, typer.Option("--no-eos", help="Score each text as a prefix.")] = False,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Print each text's log-probability and number of tokens."""
    lines, loaded = _texts(texts or [], input_file), lmloom.load(model, device=device)
    if loaded.spec.objective.masked:
        typer.echo("This is a masked model: each score is a pseudo-log-likelihood.", err=True)
    while group := list(itertools.islice(lines, _LINES_AT_ONCE)):
        for result in loaded.score(group, given=given, eos=not no_eos):
            if as_json:
                write_json(attrs.asdict(result))
            else:
                write(f"{result.log_prob:.4f}\t{result.tokens}\t{result.text}\n")


def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")] = "",
    max_tokens: Annotated[int, typer.Option(help="Stop here unless EOS comes first.")] = 200,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Or here; repeatable.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="1 unless given; 0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep so many likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep the fewest that sum to this.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the sample repeatable.")] = None,
    decoder: Annotated[str, typer.Option(metavar="NAME", help="See: list decoder.")] = DEFAULT,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="An option of the decoder."),
    ] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Continue a prompt."""
    flags = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    options |= {"max_tokens": max_tokens, "seed": seed, "decoder": decoder, "stop": stop or ()}
    options |= parse_overrides(settings or [])
    loaded = lmloom.load(model, device=device)
    if as_json:
        result = loaded.generate(prompt, **options)
        write_json({"text": result.text, "finish": result.finish})
        return
    stream = loaded.stream(prompt, **options)
    for piece in itertools.chain([prompt] if sys.stdout.isatty() else [], stream, ["\n"]):
        write(piece)


def tokenize(
    model: ModelName,
    text: Annotated[str | None, typer.Argument()] = None,
    input_file: InputFile = None,
    as_json: AsJson = False,
) -> None:
    """Print the ids of a text, and the symbols that they stand for."""
    lines = _texts([] if text is None else [text], input_file)
    tokenizer = lmloom.load(model, device="cpu").tokenizer
    for ids in map(tokenizer.encode, lines):
        if as_json:
            write_json({"ids": ids})
        else:
            symbols = (tokenizer.decode_bytes([i]).decode(errors="backslashreplace") for i in ids)
            write(f"{' '.join(map(str, ids))}\t{'|'.join(symbols)}\n")


def _texts(arguments: list[str], file: str | None) -> Iterator[str]:
    if bool(arguments) == (file is not None):
        raise LmloomError("give either TEXT or --input FILE")
    return iter(arguments) if file is None else _lines(file)


def _lines(file: str) -> Iterator[str]:
    try:
        with open(0 if file == "-" else file, encoding="utf-8-sig", closefd=file != "-") as lines:
            for line in lines:
                yield line.removesuffix("\n")
    except OSError as error:
        raise LmloomError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise LmloomError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
