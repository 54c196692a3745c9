"""The command line. It imports no torch until a command runs."""

import json
from typing import Annotated

import attrs
import typer

import lmloom


class Fill(lmloom.Command):
    """`lmloom fill MODEL TEXT` ranks words for the [MASK] in a text, with any kind of model."""

    def run(
        self,
        model: Annotated[str, typer.Argument(metavar="MODEL", help='A run, or "source:name".')],
        text: Annotated[str, typer.Argument(help="With [MASK] for the gap.")],
        candidates: Annotated[str | None, typer.Option(metavar="A,B", help="Rank these.")] = None,
        top: Annotated[int, typer.Option(help="How many to show, without --candidates.")] = 5,
        no_eos: Annotated[bool, typer.Option("--no-eos", help="The text may go on.")] = False,
        device: Annotated[str, typer.Option(help="A torch device.")] = "auto",
        as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    ) -> None:
        """Fill the [MASK] in a text."""
        from lmloom_scoring.filling import fill

        words = None if candidates is None else [word.strip() for word in candidates.split(",")]
        found = fill(lmloom.load(model, device=device), text, words, top=top, eos=not no_eos)
        if as_json:
            typer.echo(json.dumps({"candidates": [attrs.asdict(each) for each in found]}))
        else:
            typer.echo("\n".join(f"{each.probability:.4f}\t{each.text}" for each in found))
