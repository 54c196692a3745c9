"""`lmloom plugin`: the commands for plugin authors."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

import lmloom
from lmloom._api.parts import devkit
from lmloom._cli.inputs import AsJson
from lmloom._cli.output import write, write_columns, write_json
from lmloom._errors import counted

_KINDS = (
    "tokenizer, embedding, encoder, head, projection, objective, regularizer, optimizer, loader, "
    "adapter, processor, drafter or family; in the transformer, attention, attention_mod, "
    "feed_forward, norm, positions or residual."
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
    devkit("scaffold").command(folder, kind, name, as_json)


@app.command()
def check(
    plugin: Annotated[str, typer.Argument(metavar="PLUGIN", help="See: plugin list.")],
    as_json: AsJson = False,
) -> None:
    """Hold a plugin's parts to their laws. Exits with 1 if one fails."""
    passed = devkit("laws").command(plugin, as_json)
    raise typer.Exit(0 if passed else 1)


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
    for plugin in plugins:
        origin = plugin["distribution"] or plugin["origin"] or "not installed"
        if plugin["distribution"] and plugin["editable"]:
            origin += " (editable)"
        state = plugin["state"]
        if plugin["error"]:
            state += f": {plugin['error'].splitlines()[0]}"
        elif plugin["parts"]:
            state += f": {counted(len(plugin['parts']), 'part')}"
        rows.append([plugin["name"], plugin["version"] or "-", origin, state])
    write_columns(rows)
    for plugin in plugins:
        if traceback and plugin["traceback"]:
            write(f"\n{plugin['name']}:\n{plugin['traceback']}")
