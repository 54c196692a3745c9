"""The entry point, which turns a user's mistake into a short message and exit status 2."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

import lmloom
from lmloom._cli import parts, plugins, specs, use
from lmloom._cli.help import GroupedCommands
from lmloom._cli.process import tune_process
from lmloom._errors import LmloomError, inert
from lmloom._registry import distributions
from lmloom._registry.settings import ALLOW_CODE_CHANGE

_COMMANDS: dict[str, Callable[..., None]] = {
    "init": specs.init,
    "check": specs.check,
    "train": specs.train,
    "eval": use.evaluate,
    "score": use.score,
    "generate": use.generate,
    "tokenize": use.tokenize,
    "list": parts.list_parts,
    "describe": parts.describe,
    "schema": parts.schema,
}
_REGISTRY_HELP = "Read plugin settings from this file, not $LMLOOM_REGISTRY or ./registry.toml."
_CODE_HELP = "Open or resume runs although the code of their parts has changed."


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"lmloom {distributions.installed().version}")
        raise typer.Exit


def _root(
    registry: Annotated[str, typer.Option(metavar="FILE", help=_REGISTRY_HELP)] = "",
    allow_code_change: Annotated[
        bool, typer.Option("--allow-code-change", help=_CODE_HELP)
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Assemble a language model from plugins, train it and put it to use.

    To start: lmloom train --data input.txt --out runs/first
    """


def _application(command: str) -> typer.Typer:
    app = typer.Typer(
        cls=GroupedCommands,
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, function in _COMMANDS.items():
        app.command(name)(function)
    app.add_typer(plugins.app, name="plugin")
    if command not in (own := [*_COMMANDS, "plugin"]):
        offered = {p["name"]: p["summary"] for p in _installed(command) if p["kind"] == "command"}
        for name in sorted(offered.keys() - own):
            if name != command:  # It is only to be listed, and importing it could be slow, or fail.
                app.command(name, help=offered[name])(lambda: None)
            elif isinstance(run := lmloom.get("command", name)().run, typer.Typer):
                app.add_typer(run, name=name)
            else:
                app.command(name)(run)
    return app


def _installed(command: str) -> list[dict[str, str]]:
    """The help is shown even where registry.toml is wrong."""
    try:
        return lmloom.list_parts()
    except LmloomError as error:
        if command:
            raise
        warnings.warn(str(error), stacklevel=1)
        return []


def _take_common_options(arguments: list[str]) -> list[str]:
    """They may stand anywhere. The registry decides which commands there are, so comes first."""
    parser = argparse.ArgumentParser("lmloom", add_help=False, allow_abbrev=False)
    parser.add_argument("--registry")
    parser.add_argument("--allow-code-change", action="store_true")
    options, rest = parser.parse_known_args(arguments)
    if options.registry:
        os.environ["LMLOOM_REGISTRY"] = options.registry
    if options.allow_code_change:
        os.environ[ALLOW_CODE_CHANGE] = "1"
    return rest


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    typer.echo(inert(f"warning: {message}"), err=True)


def run(arguments: list[str]) -> None:
    for stream in (sys.stdout, sys.stderr):  # On Windows a pipe would get the local code page.
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            rest = _take_common_options(arguments)
            command = next((word for word in rest if not word.startswith("-")), "")
            _application(command)(rest, prog_name="lmloom", obj=arguments)
    except LmloomError as error:
        typer.echo(inert(f"error: {error}"), err=True)
        sys.exit(2)


def main() -> None:
    tune_process()
    run(sys.argv[1:])
