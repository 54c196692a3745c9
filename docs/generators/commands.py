"""Each command with its arguments, as its `--help` has them."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from generators import table
from lmloom._cli.app import _application
from lmloom._cli.help import grouped

INTRODUCTION = """\
`lmloom COMMAND --help` prints the same, and `python -m lmloom` is the same program.
[JSON and metrics](output.md) describes what `--json` prints, and the exit statuses.

Wherever a command reads a file, `-` stands for standard input. `--registry FILE` names other
[plugin settings](spec-files.md#registrytoml), and `lmloom --version` prints the version.
"""


def page() -> Iterator[str]:
    yield from ["# Commands\n", INTRODUCTION]
    for title, names in grouped(commands_for("")):
        yield f"## {title}\n"
        for name in names:
            yield from section(name, commands_for(name)[name])


def commands_for(name: str) -> dict[str, Any]:
    """A plugin's command is imported only when it is the one that is named."""
    return typer.main.get_command(_application(name)).commands


def section(name: str, command: Any) -> Iterator[str]:
    if hasattr(command, "commands"):
        for inner, each in command.commands.items():
            yield from section(f"{name} {inner}", each)
        return
    arguments = [usage(each) for each in command.params if each.param_type_name == "argument"]
    yield f"### {name}\n\n{inspect.cleandoc(command.help)}\n"
    yield f"```text\n{' '.join(['lmloom', name, *arguments, '[OPTIONS]'])}\n```\n"
    rows = ([f"`{usage(each)}`", default(each), meaning(each)] for each in command.params)
    yield from table(["Argument", "Default", "Meaning"], rows)


def usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
        return name if parameter.required or name.startswith("[") else f"[{name}]"
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    value = "N" if parameter.type.name.startswith(("int", "float")) else "NAME"
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or value}".replace("|", " or ")


def default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if parameter.secondary_opts and parameter.default is not None:
        return f"`{(parameter.opts if parameter.default else parameter.secondary_opts)[0]}`"
    unset = parameter.default is None or parameter.default is False or parameter.default == ""
    return "" if unset else f"`{parameter.default}`"


def meaning(parameter: Any) -> str:
    choices = ", ".join(f"`{each}`" for each in getattr(parameter.type, "choices", ()))
    return f"{parameter.help or ''} {f'One of {choices}.' * bool(choices)}".strip()
