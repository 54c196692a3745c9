"""Specs as flat settings, and those among them that tell runs apart."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Settings = Mapping[str, Any]
SpecSource = str | os.PathLike[str] | Settings

# The seed is what runs are averaged over, and the others only say how a run is watched.
_UNIMPORTANT = {"seed", "callback", "train.save_every"}


def flatten(table: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its key as `--set` takes it. A list of parts also has its types."""
    for name, value in table.items():
        if (key := prefix + name) in _UNIMPORTANT:
            continue
        if isinstance(value, Mapping):
            yield from flatten(value, f"{key}.")
        elif isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
            yield key, " + ".join(str(item.get("type")) for item in value) or "none"
            for index, item in enumerate(value):
                yield from flatten(item, f"{key}[{index}].")
        else:
            yield key, value


def differing(everyone: Sequence[Settings]) -> list[str]:
    """The keys with several values. An option that only some types have is no difference."""

    def differs(key: str) -> bool:
        types = {_type_at(each, key) for each in everyone if key in each}
        concerned = (each for each in everyone if key in each or _type_at(each, key) in types)
        return len({shown(each.get(key)) for each in concerned}) > 1

    keys = dict.fromkeys(key for each in everyone for key in each)
    return [key for key in keys if not key.endswith("].type") and differs(key)]


def _type_at(settings: Settings, key: str) -> str:
    """The types of the parts that hold a key, from the outermost in."""
    steps = key.removesuffix(".type").split(".")
    return str([settings.get(".".join([*steps[:n], "type"])) for n in range(1, len(steps))])


def shown(value: Any) -> str:
    """Briefly: a part's table is its type, with its other options in brackets."""
    if isinstance(value, Mapping):
        options = label({key: each for key, each in value.items() if key != "type"})
        return f"{value.get('type', '')}{f'({options})' * bool(options)}"
    if isinstance(value, list | tuple):
        return " + ".join(map(shown, value)) or "none"
    if isinstance(value, type):
        return value.__name__
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)


def label(settings: Settings) -> str:
    return ", ".join(f"{key}={shown(value)}" for key, value in settings.items())


def printable(text: str) -> str:
    """With escapes for line ends and for all that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def scientific(number: float, style: str = ".1e") -> str:
    """With a short exponent: 2.5e9, not 2.5e+09."""
    return format(number, style).replace("e+0", "e").replace("e+", "e")
