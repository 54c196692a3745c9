"""The command line. It imports no torch until a command runs."""

from pathlib import Path
from typing import Annotated, Literal

import attrs
import typer

import lmloom
from lmloom import cli


class Fill(lmloom.Command):
    """`lmloom fill MODEL TEXT` ranks words for the [MASK] in a text, with any kind of model."""

    def run(
        self,
        model: cli.ModelArgument,
        text: Annotated[str, typer.Argument(help="With [MASK] for the gap.")],
        candidates: Annotated[str | None, typer.Option(metavar="A,B", help="Rank these.")] = None,
        top: Annotated[int, typer.Option(help="How many to show, without --candidates.")] = 5,
        eos: Annotated[bool, typer.Option(help="Without EOS, the text may go on.")] = True,
        device: cli.Device = "auto",
        weights: cli.Weights = "auto",
        as_json: cli.AsJson = False,
    ) -> None:
        """Fill the [MASK] in a text."""
        from lmloom_scoring.filling import fill

        words = None if candidates is None else [word.strip() for word in candidates.split(",")]
        found = fill(
            lmloom.load(model, device=device, weights=weights), text, words, top=top, eos=eos
        )
        if as_json:
            cli.write_json({"candidates": [attrs.asdict(word) for word in found]})
        else:
            cli.write("".join(f"{word.probability:.4f}\t{word.text}\n" for word in found))


class Rescore(lmloom.Command):
    """`lmloom rescore MODEL NBEST` picks by a recogniser's score and the model's."""

    def run(
        self,
        model: cli.ModelArgument,
        nbest: Annotated[Path, typer.Argument(help="JSON Lines: id, hyps, and perhaps ref.")],
        weight: Annotated[float | None, typer.Option(help="The model's; 0.5 by default.")] = None,
        tune: Annotated[
            Path | None, typer.Option(metavar="FILE", help="Choose the weight on these lists.")
        ] = None,
        case: Annotated[
            Literal["auto", "keep", "lower", "sentence"],
            typer.Option(help="The letter case in which the model reads them."),
        ] = "auto",
        eos: Annotated[
            bool | None,
            typer.Option(help="Score each text's end; by default if the model is masked."),
        ] = None,
        summary: Annotated[bool, typer.Option("--summary", help="Only the figures.")] = False,
        device: cli.Device = "auto",
        weights: cli.Weights = "auto",
        as_json: cli.AsJson = False,
    ) -> None:
        """Pick from a speech recogniser's n-best lists."""
        from lmloom_scoring.rescoring import rescore

        loaded = lmloom.load(model, device=device, weights=weights)
        tune = tune and cli.as_file(tune)
        result = rescore(loaded, cli.as_file(nbest), weight=weight, tune=tune, case=case, eos=eos)
        if summary:
            figures = attrs.asdict(result, filter=lambda f, v: f.name != "picks" and v is not None)
            (cli.write_json if as_json else cli.write_figures)(figures)
            return
        for pick in result.picks:
            if as_json:
                cli.write_json(pick)
            else:
                cli.write(f"{pick['id']}\t{pick['text']}\n")
        note = f"Weight {result.weight:g}, --case {result.case}."
        if result.wer_before is not None:
            note += (
                f" Word error rate: {result.wer_before:.2%} before, {result.wer_after:.2%} after."
            )
        typer.echo(note, err=True)
