"""The commands about installed parts."""

import json
from typing import Annotated

import typer

import lmloom
from lmloom._cli.options import AsJson
from lmloom._cli.output import write, write_columns, write_json
from lmloom._toml.values import shown


def list_parts(
    kind: Annotated[str | None, typer.Argument(help="Such as encoder or optimizer.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the installed parts."""
    parts = lmloom.list_parts(kind)
    if as_json:
        write_json({"parts": parts})
    else:
        columns = ["kind", "name", "plugin", "summary"]
        write_columns(
            [[c.upper() for c in columns], *([part[c] for c in columns] for part in parts)]
        )


def describe(
    kind: Annotated[str, typer.Argument(help="Such as encoder.")],
    name: Annotated[str, typer.Argument(help="Such as lstm.")],
    as_json: AsJson = False,
) -> None:
    """Explain a part and its options."""
    part = lmloom.describe(kind, name)
    if as_json:
        write_json(part)
        return
    write(f'{kind} "{part["name"]}", from the plugin {part["plugin"]}\n\n{part["description"]}\n')
    for option in part["options"]:
        default = "" if option["default"] is None else f" = {shown(option['default'])}"
        note = ", required" if option["required"] else ""
        write(f"\n{option['name']}{default}  ({option['expects']}{note})\n")
        write(f"    {option['help']}\n" if option["help"] else "")


def schema(as_json: Annotated[bool, typer.Option("--json", help="On one line.")] = False) -> None:
    """Print a JSON Schema of specs, for editors."""
    write(json.dumps(lmloom.schema(), indent=None if as_json else 2) + "\n")
