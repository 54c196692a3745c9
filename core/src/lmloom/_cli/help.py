"""`lmloom --help`, which lists the commands by what people want to do."""

import inspect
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


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """A command that is not installed is passed over, and an unknown one comes last."""
        width = max(map(len, left := dict(self.commands)))
        for title, names in (*_GROUPS.items(), (_REST, sorted(left))):
            found = {name: left.pop(name) for name in names if name in left}
            rows = [(name.ljust(width), _summary(each.help)) for name, each in found.items()]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _summary(text: str | None) -> str:
    """The first sentence, without its full stop."""
    return inspect.cleandoc(text or "").partition("\n")[0].partition(". ")[0].removesuffix(".")
