"""Subcommands of `lmloom`."""

import abc
from typing import Any

from lmloom._interfaces.part import Part


class Command(Part):
    """Adds `lmloom NAME`. Implement `run`. The summary that it is registered with lists it."""

    kind = "command"

    @abc.abstractmethod
    def run(self, *args: Any, **kwargs: Any) -> None:
        """Do the work. typer makes the command line and its help from the signature.

        For a command with commands of its own, set `run` to a `typer.Typer` instead.
        """
