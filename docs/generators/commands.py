"""Each command with its arguments, as its `--help` has them."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from generators import table
from lmloom._cli.app import _application, grouped

INTRODUCTION = """\
`lmloom COMMAND --help` prints the same, and `python -m lmloom` is the same program.
[JSON and metrics](output.md) describes what `--json` prints, and the exit statuses.

`-` stands for standard input in `--input`, and for the data of `train`, `eval`, `rescore` and
`inspect`. `--registry FILE` names other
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
        for inner, subcommand in command.commands.items():
            yield from section(f"{name} {inner}", subcommand)
        return
    context = typer.Context(command)
    rows = [row(parameter, context) for parameter in command.params]
    arguments = [label.strip("`") for label, _ in rows if not label.startswith("`-")]
    yield f"### {name}\n\n{inspect.cleandoc(command.help)}\n"
    yield f"```text\n{' '.join(['lmloom', name, *arguments, '[OPTIONS]'])}\n```\n"
    yield from table(["Argument", "Meaning"], rows)


def row(parameter: Any, context: typer.Context) -> tuple[str, str]:
    label, meaning = parameter.get_help_record(context)
    if not label.startswith("-"):
        label = label.partition(" <")[0].upper()  # An argument's type says nothing to a user.
        label = label if parameter.required or label.startswith("[") else f"[{label}]"
    return f"`{label.replace('|', ', ')}`", " ".join(meaning.split())
