"""TOML, within limits that no real spec comes near."""

import re
import tomllib
from collections.abc import Mapping
from typing import Any

LARGEST, DEEPEST = 2**22, 32  # characters, and levels

# tomllib takes time and memory quadratic in the steps of one key.
_LONG_KEY = re.compile(
    rf"""^[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{DEEPEST}}}""",
    re.MULTILINE,
)
_SLIPS = {
    "[“”‘’]": "Use straight quotes.",
    "\xa0": "It has a no-break space.",
    r"\\": "Write paths with /, or in single quotes.",
    r"= *(\d+,\d|\.\d)": "A fraction is written 0.1.",
    r"= *(True|False)": "Write true or false.",
    r"= *[^\W\d]": "Put a word in quotes.",
}
_TOO_DEEP = f"it is nested more than {DEEPEST} deep"


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError."""
    if len(text) > LARGEST:
        raise ValueError(f"it is longer than {LARGEST:,} characters")
    if _LONG_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(_explained(str(error), text)) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _refuse_if_deep(table, DEEPEST)
    return table


def _explained(message: str, text: str) -> str:
    """With the line at fault, and the usual slip that it shows."""
    if not (place := re.search(r"at line (\d+)", message)):
        return message
    line = text.split("\n")[int(place[1]) - 1].strip()[:100]
    hint = next((hint for slip, hint in _SLIPS.items() if re.search(slip, line)), "")
    return f"{message}\n  {''.join(filter(str.isprintable, line))}\n{hint}".rstrip()


def _refuse_if_deep(value: object, room: int) -> None:
    if room < 0:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            _refuse_if_deep(item, room - 1)
