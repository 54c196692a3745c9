"""The errors that users can mend, and the phrases that their messages share."""

import difflib
import re
from collections.abc import Iterable
from typing import Any


class LmloomError(Exception):
    """A mistake in what was asked for. The message gives the cause and the way out."""


class SpecError(LmloomError):
    """Everything that is wrong with one spec, each problem as "key: what was expected"."""

    problems: list[str]

    def __init__(self, source: str, problems: Iterable[str]) -> None:
        self.source, self.problems = source, list(problems)
        super().__init__(source, self.problems)

    def __str__(self) -> str:
        heading = f"{self.source} has {counted(len(self.problems), 'problem')}:"
        return "\n  ".join([heading, *self.problems])


class Diverged(LmloomError):
    """In training, the loss or a weight stopped being finite."""


class Interrupted(KeyboardInterrupt):
    """Training was told to stop. `model` is the model as it then stood."""

    model: Any

    def __init__(self, message: str = "", model: Any = None) -> None:
        super().__init__(message)
        self.model = model


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def inert(text: str) -> str:
    """With escapes for all that a terminal would obey, but for tabs and line ends."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    choices = sorted(set(choices))
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."
