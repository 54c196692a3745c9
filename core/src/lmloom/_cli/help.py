"""`lmloom --help`, which lists the commands by what people want to do."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

from typer.core import TyperGroup

_GROUPS = {
    "Train a model": ("init", "check", "train", "runs"),
    "Test an idea": ("trial", "sweep", "compare", "report"),
    "Measure a model": ("eval", "benchmark", "score", "inspect", "tokenize"),
    "Use a model": ("generate", "chat", "serve", "predict", "fill", "rescore", "export"),
    "Find and write parts": ("list", "describe", "plugin", "schema"),
}
_REST = "Other commands"


def grouped(installed: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Each title with its commands. One that no group names, such as a stranger's, comes last."""
    others = sorted(set(installed).difference(*_GROUPS.values()))
    for title, names in (*_GROUPS.items(), (_REST, others)):
        if found := [name for name in names if name in installed]:
            yield title, found


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in grouped(self.commands):
            rows = [(name.ljust(width), _summary(self.commands[name].help)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)


def _summary(text: str | None) -> str:
    """The first sentence, without its full stop."""
    return inspect.cleandoc(text or "").partition("\n")[0].partition(". ")[0].removesuffix(".")
