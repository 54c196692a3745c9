"""The command line. It imports no torch until a command runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import lmloom
from lmloom import cli

_FIELD = "data.field"
_LENGTHS = ("data.max_length", "data.too_long")


class Predict(lmloom.Command):
    """`lmloom predict MODEL TEXT...` gives the answer of a model's task for each text."""

    def run(
        self,
        model: cli.ModelArgument,
        texts: cli.Texts = None,
        input_file: cli.InputFile = None,
        settings: Annotated[
            list[str] | None,
            typer.Option("--set", metavar="KEY=VALUE", help="A key of [data] or [task]."),
        ] = None,
        device: cli.Device = "auto",
        weights: cli.Weights = "auto",
        as_json: cli.AsJson = False,
    ) -> None:
        """Label, tag or translate texts. FILE may be a table with the columns of the run's data."""
        file = input_file and str(cli.as_file(Path(input_file)))  # A table is read more than once.
        lines, changes = cli.read_texts(texts or [], file), cli.parse_overrides(settings or [])
        options = {k.removeprefix("task."): v for k, v in changes.items() if k.startswith("task.")}
        options |= {k.removeprefix("data."): changes.pop(k) for k in _LENGTHS if k in changes}
        loaded = lmloom.load(model, device=device, weights=weights)
        if file and _FIELD in changes and not hasattr(loaded.reader(), "field"):
            inputs: Iterator[Any] = cli.read_texts([], file, str(changes.pop(_FIELD)))
            loaded.reader(changes)  # A wrong key is still refused.
        else:
            inputs = _inputs(loaded.reader(changes), texts or [], file) or lines
        for group in cli.in_groups(inputs):
            for answer in loaded.predict(group, **options):
                if as_json:
                    cli.write_json(answer)
                    continue
                cut = answer.pop("cut", False)
                cli.write(_shown(answer) + "\n")
                if cut:
                    typer.echo("[This answer reached task.max_tokens or model.context.]", err=True)


def _inputs(data: object, texts: list[str], file: str | None) -> Iterator[Any] | None:
    """The inputs that are not simply a text each: the rows of a table, or arguments two by two."""
    if not isinstance(data, lmloom.ExampleData):
        return None
    if file is not None:
        return data.inputs(lmloom.Source(file))
    if data.paired and len(texts) % 2 == 0 and "\t" not in "".join(texts):
        return zip(texts[::2], texts[1::2], strict=True)
    return None


def _shown(answer: dict[str, Any]) -> str:
    """One line for each input."""
    if "entities" in answer:
        spans = (f"{e['label']} {e['start']}-{e['end']} {e['text']!r}" for e in answer["entities"])
        return "\t".join(spans)
    if "probabilities" in answer:
        return f"{answer['label']}\t{answer['probabilities'][answer['label']]:.4f}"
    if "reward" in answer:
        return f"{answer['reward']:.4f}"
    return "\t".join(" ".join(str(value).splitlines()) for value in answer.values())
