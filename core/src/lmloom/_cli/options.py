"""The arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer


def _use_registry(path: Path | None) -> None:
    if path:
        os.environ["LMLOOM_REGISTRY"] = str(path)


RegistryFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        callback=_use_registry,
        help="Plugin settings to use instead of $LMLOOM_REGISTRY or ./registry.toml.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder.")]
Device = Annotated[str, typer.Option(help='A torch device; "auto" takes CUDA, MPS, then the CPU.')]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one value of the spec; repeatable."),
]
