"""A first spec to edit."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmloom._api.inheritance import with_detected, with_implied
from lmloom._api.model import PathLike
from lmloom._config.layers import read_layers
from lmloom._config.resolve import RawSpec
from lmloom._config.serialize import as_toml
from lmloom._data.default_parts import open_corpus
from lmloom._errors import LmloomError
from lmloom._registry.catalog import DEFAULT
from lmloom._runtime.console import Console


def init(
    path: PathLike = "model.toml",
    *,
    data: PathLike | None = None,
    preset: str = DEFAULT,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Write a short spec for `data`, with what the preset would choose beneath it as comments."""
    path = Path(path)
    raw = RawSpec(
        read_layers({"preset": preset, "data": {"train": data or "input.txt"}}, overrides)
    )
    raw = with_detected(raw, Console(False))
    spec, raw = raw.given, with_implied(raw)
    choices, corpus = raw.preset(), "a corpus of 1 MB"
    if data is not None and (reader := raw.resolve(choices, training=True).data):
        statistics = open_corpus(reader, Console(False), training=False).statistics()
        choices, corpus = raw.preset(statistics), "this corpus"
    if data is not None:
        spec["data"]["train"] = _as_seen_from(path.parent, Path(data))
    advice = f"For {corpus} the preset chooses the following. Uncomment what you want to change."
    left_open = [entry for entry in choices.table.items() if entry[0] not in raw.given]
    tables = "\n".join(_tables(*entry) for entry in left_open)
    comments = "".join(
        f"# {line}\n" if line else "\n" for line in [advice, "", *tables.splitlines()]
    )
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(f"{as_toml(spec)}\n{comments}")
    except OSError as error:
        raise LmloomError(f"cannot create {path}: {error.strerror}") from None
    return path


def _as_seen_from(folder: Path, data: Path) -> str:
    return (data if data.is_absolute() else Path(os.path.relpath(data, folder))).as_posix()


def _tables(name: str, value: object) -> str:
    """Lists as [[tables]], which unlike an inline array may stand anywhere in the file."""
    if isinstance(value, list):
        return "\n".join(f"[[{name}]]\n{as_toml(item)}" for item in value)
    return as_toml({name: value})
