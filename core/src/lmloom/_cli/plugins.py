"""`lmloom plugin`: the commands for plugin authors."""

import collections
import itertools
import shlex
import textwrap
import warnings
from pathlib import Path
from typing import Annotated

import attrs
import typer

import lmloom
from lmloom._cli.inputs import AsJson
from lmloom._cli.output import write, write_columns, write_json
from lmloom._errors import counted

_KINDS = (
    "tokenizer, embedding, encoder, head, projection, objective, regularizer, optimizer, loader, "
    "adapter, processor or family; in the transformer, attention, attention_mod, feed_forward, "
    "norm, positions or residual."
)

app = typer.Typer(help="Write, check and list plugins.", no_args_is_help=True)


@app.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    kind: Annotated[str, typer.Option(help=_KINDS)],
    name: Annotated[str, typer.Option(help="Of the part and its plugin.")],
    as_json: AsJson = False,
) -> None:
    """Write a package with one working part, its tests and a spec."""
    files = lmloom.new_plugin(folder, kind=kind, name=name)
    if as_json:
        write_json({"files": files})
        return
    (part,) = (file for file in files if file.name == f"{kind}.py")
    write(
        f"Wrote {folder}. The part is in {part}. Next:\n"
        f"  cd {shlex.quote(str(folder))}\n"
        "  pip install -e '.[test]'\n"
        f"  lmloom plugin check {name}\n"
        "  lmloom train example.toml --out runs/first\n"
    )


@app.command()
def check(
    plugin: Annotated[str, typer.Argument(metavar="PLUGIN", help="See: plugin list.")],
    as_json: AsJson = False,
) -> None:
    """Hold a plugin's parts to their laws. Exits with 1 if one fails."""
    from lmloom._devkit.laws.cases import distinct

    outcomes = []
    for part, group in itertools.groupby(lmloom.testing.law_outcomes(plugin), lambda o: o.part):
        outcomes += (found := list(group))
        if as_json:
            continue
        if passed := [each.law for each in found if each.state == "passed"]:
            line = f"{part} keeps: {', '.join(passed)}"
            write(textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False) + "\n")
        write("".join(f"{each}\n" for each in found if each.state == "exempt"))
    counts = collections.Counter(each.state for each in outcomes)
    if as_json:
        write_json({"passed": not counts["failed"], "laws": list(map(attrs.asdict, outcomes))})
    else:
        failures = list(distinct(each for each in outcomes if each.state == "failed"))
        write("".join(f"\n{each}\n" for each in failures) + "\n" * bool(failures))
        if repeats := counts["failed"] - len(failures):
            write(f"Not shown: {counted(repeats, 'failure')} with the same counter-examples.\n")
        tally = ", ".join(f"{count} {state}" for state, count in counts.most_common())
        write(f"{counted(len(outcomes), 'check')}: {tally}.\n")
    raise typer.Exit(1 if counts["failed"] else 0)


@app.command("list")
def list_plugins(
    traceback: Annotated[bool, typer.Option("--traceback", help="Of each that failed.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the plugins, with their versions, origins and states."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "plugin .* is left out")  # The table says so.
        plugins = lmloom.list_plugins()
    if as_json:
        write_json({"plugins": plugins})
        return
    rows = [["NAME", "VERSION", "ORIGIN", "STATE"]]
    for each in plugins:
        origin = each["origin"] or "not installed"
        if each["distribution"]:
            origin = each["distribution"] + " (editable)" * each["editable"]
        detail = each["error"] or counted(len(each["parts"]), "part") * bool(each["parts"])
        state = ": ".join([each["state"], *detail.splitlines()[:1]])
        rows.append([each["name"], each["version"] or "-", origin, state])
    write_columns(rows)
    for each in (each for each in plugins if each["traceback"] and traceback):
        write(f"\n{each['name']}:\n{each['traceback']}")
