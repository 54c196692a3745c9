"""`lmloom cache`: what has been tokenised, and the room that it takes."""

import datetime
from typing import Annotated, Any

import typer

from lmloom._cli.options import AsJson
from lmloom._cli.output import write, write_columns, write_json
from lmloom._errors import LmloomError


def cache(
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the entries that no run is using.")
    ] = False,
    keep_days: Annotated[
        float | None, typer.Option(metavar="N", min=0, help="Keep what was used in so many days.")
    ] = None,
    keep_gb: Annotated[
        float | None, typer.Option(metavar="N", min=0, help="Keep so much, of the latest used.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the token cache, or prune it."""
    from rich.filesize import decimal

    from lmloom._data.inventory import Inventory

    if (limited := keep_days is not None or keep_gb is not None) and not prune:
        raise LmloomError("--keep-days and --keep-gb go with --prune")
    found = before = Inventory()
    if prune:
        before.prune(keep_days, (keep_gb and keep_gb * 1e9) if limited else 0)
        found = Inventory()
    entries: list[dict[str, Any]] = [
        {name: getattr(entry, name) for name in ("split", "files", "tokenizer", "tokens", "in_use")}
        | {"bytes": found.size_of([entry]), "used": _shown(entry.used)}
        for entry in found.entries
    ]
    freed, rest = before.size - found.size, found.size - found.size_of(found.entries)
    if as_json:
        write_json({"folder": found.folder, "bytes": found.size, "freed": freed, "splits": entries})
        return
    rows = [
        [
            "in use" if each["in_use"] else each["used"],
            decimal(each["bytes"]),
            f"{each['tokens']:,}",
            *(each[name] for name in ("tokenizer", "split", "files")),
        ]
        for each in entries
    ]
    if rows:
        write_columns([["used", "size", "tokens", "tokenizer", "split", "files"], *rows])
    others = f", of which {decimal(rest)} are fingerprints and unused shards" * bool(rest)
    write(
        f"Freed {decimal(freed)}. " * prune
        + f"{found.folder} holds {decimal(found.size)}{others}.\n"
    )


def _shown(moment: float) -> str:
    return f"{datetime.datetime.fromtimestamp(moment).astimezone():%Y-%m-%d %H:%M}"
