"""The command line. It imports no torch until a command runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import lmloom
from lmloom import cli


class Export(lmloom.Command):
    """`lmloom export MODEL --to PATH` writes a model for transformers or for llama.cpp."""

    def run(
        self,
        model: Annotated[
            str | None, typer.Argument(metavar="[MODEL]", help='A run folder, or "source:name".')
        ] = None,
        to: Annotated[
            Path | None, typer.Option(metavar="PATH", help="The folder to write, or the GGUF file.")
        ] = None,
        check: Annotated[
            Path | None, typer.Option(metavar="SPEC", help="Only say whether a spec will export.")
        ] = None,
        overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace PATH's.")] = False,
        as_json: cli.AsJson = False,
        format: Annotated[
            Literal["transformers", "peft", "gguf"] | None,
            typer.Option(help='By default "transformers", unless PATH ends in .gguf.'),
        ] = None,
        approximate: Annotated[
            bool,
            typer.Option("--approximate", help="Accept the ways in which llama.cpp would differ."),
        ] = False,
    ) -> None:
        """Write a folder that transformers or PEFT loads, or a GGUF file that llama.cpp runs."""
        from lmloom_huggingface.exporting import architecture, export, format_of

        chosen = format_of(to, format)
        if check and not model and (chosen == "gguf" or not to):
            built = lmloom.build(check)
            result = {"architecture": architecture(built, chosen, approximate=approximate)}
            message = f"{check} will export as {result['architecture']}.\n"
            if not (format or to):
                message += f"{_as_gguf(built)}\n"
        elif model and to and not check:
            loaded = lmloom.load(model, device="cpu")
            path = export(loaded, to, overwrite=overwrite, format=chosen, approximate=approximate)
            named_in = "gguf" if chosen == "gguf" else "transformers"
            result = {"architecture": architecture(loaded, named_in, approximate=approximate)}
            result["file" if chosen == "gguf" else "folder"] = str(path)
            message = f"Wrote {path} as {result['architecture']}.\n"
        else:
            raise lmloom.LmloomError("give either MODEL and --to PATH, or --check SPEC")
        if as_json:
            cli.write_json(result)
        else:
            cli.write(message)


def _as_gguf(model: lmloom.Model) -> str:
    from lmloom_huggingface.exporting import architecture

    try:
        return f"It will also export as GGUF, with the architecture {architecture(model, 'gguf')}."
    except lmloom.LmloomError as error:
        return f"It {error}"
