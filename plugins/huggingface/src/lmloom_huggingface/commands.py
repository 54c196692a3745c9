"""The command line. It imports no torch until a command runs."""

from pathlib import Path
from typing import Annotated

import typer

import lmloom
from lmloom import cli


class Export(lmloom.Command):
    """`lmloom export MODEL --to DIR` writes a model and its tokenizer for transformers."""

    def run(
        self,
        model: Annotated[
            str | None, typer.Argument(metavar="[MODEL]", help='A run folder, or "source:name".')
        ] = None,
        to: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write.")] = None,
        check: Annotated[
            Path | None, typer.Option(metavar="SPEC", help="Only say whether a spec will export.")
        ] = None,
        overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace DIR's.")] = False,
        as_json: cli.AsJson = False,
    ) -> None:
        """Write a folder that transformers loads."""
        from lmloom_huggingface.exporting import architecture, export

        if check and not (model or to):
            result = {"architecture": architecture(lmloom.build(check))}
            message = f"{check} will export as {result['architecture']}.\n"
        elif model and to and not check:
            loaded = lmloom.load(model, device="cpu")
            folder = export(loaded, to, overwrite=overwrite)
            result = {"architecture": architecture(loaded), "folder": str(folder)}
            message = f"Wrote {folder} as {result['architecture']}.\n"
        else:
            raise lmloom.LmloomError("give either MODEL and --to DIR, or --check SPEC")
        if as_json:
            cli.write_json(result)
        else:
            cli.write(message)
