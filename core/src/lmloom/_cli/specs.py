"""The commands that start from a spec."""

import shlex
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import lmloom
from lmloom._cli.inputs import as_file
from lmloom._cli.options import AsJson, Overrides
from lmloom._cli.output import write, write_figures, write_json
from lmloom._config.layers import parse_overrides, with_settings
from lmloom._errors import Interrupted, LmloomError, counted, inert
from lmloom._registry.catalog import DEFAULT

SpecFile = Annotated[Path | None, typer.Argument(help="A TOML file. With --data it is optional.")]
Data = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A file to train on; repeatable.")
]
Preset = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The preset that fills in what the spec leaves out."),
]
Budget = Annotated[
    str | None,
    typer.Option(metavar="AMOUNT", help='Plan the run for "10min", "200M tokens" or "1e15 FLOPs".'),
]


def init(
    spec: Annotated[Path, typer.Argument(help="The file to write.")] = Path("model.toml"),
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="The file to train on.")] = None,
    preset: Annotated[str, typer.Option(metavar="NAME", help="The starting point.")] = DEFAULT,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Write a first spec."""
    path = lmloom.init(spec, data=data, preset=preset, overrides=parse_overrides(overrides or []))
    if as_json:
        write_json({"spec": path})
    else:
        write(f"Wrote {path}. Next: lmloom train {shlex.quote(str(path))} --out runs/first\n")


def check(
    spec: SpecFile = None,
    data: Data = None,
    preset: Preset = None,
    budget: Budget = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check a spec and its data. It is printed with every default, and with its plan."""
    if not (spec or data):
        raise LmloomError("give a spec, or a text file with --data")
    from lmloom._api.setting_up import in_words
    from lmloom._config.serialize import as_toml

    report = lmloom.check(spec or {}, overrides=_changes(data, preset, budget, None, overrides))
    if as_json:
        write_json(report)
    else:
        sizes = f"{report['parameters']:,} parameters, a vocabulary of {report['vocab_size']:,}"
        lines = (
            [*report["notes"], in_words(report["plan"])] if "plan" in report else report["notes"]
        )
        plan = "".join(f"# {inert(line)}\n" for line in lines)
        write(f"{as_toml(report['spec'])}\n{plan}# No problems found: {sizes}.\n")


def train(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder for the run.")],
    spec: SpecFile = None,
    data: Data = None,
    preset: Preset = None,
    budget: Budget = None,
    overrides: Overrides = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="A torch device, such as cpu or cuda:1.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue RUN, or start it.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in RUN.")] = False,
    branch: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Go on from this run or checkpoint.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a model. Ctrl-C saves it for --resume."""
    if not (spec or data or resume or branch):
        raise LmloomError("give a spec, or a text file with --data")
    from lmloom._runtime.distributed import World

    if not (is_main := World.from_environment().is_main):
        warnings.simplefilter("ignore")  # The main process gives the same.
    changes = _changes(data, preset, budget, device, overrides)
    try:
        model = lmloom.train(
            spec or {}, out, overrides=changes, resume=resume, overwrite=overwrite, branch=branch
        )
    except Interrupted as stop:
        again = [word for word in context.obj if word not in ("--overwrite", "--resume")]
        if is_main:
            typer.echo(f"{stop} To go on:\n  lmloom {shlex.join(again)} --resume", err=True)
        raise typer.Exit(130) from None
    summary = model.summary
    if is_main and as_json:
        write_json(summary | {"seconds": model.history[-1]["seconds"]})
    elif is_main:
        write(f"Saved {out} after {counted(summary['steps'], 'step')}.\n")
        if summary["validation"]:
            write("The best checkpoint on the validation data:\n")
            write_figures(summary["validation"], indent="  ")


def _changes(
    data: list[Path] | None,
    preset: str | None,
    budget: str | None,
    device: str | None,
    overrides: list[str] | None,
) -> dict[str, Any]:
    flags = {"preset": preset, "train.budget": budget, "train.device": device}
    given = {key: value for key, value in flags.items() if value}
    files = {"data.train": [*map(as_file, data)]} if data else {}
    return with_settings(given | files, parse_overrides(overrides or []))
