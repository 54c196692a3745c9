"""Where each value came from, which names it in an error and anchors it if it is a path."""

import functools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import attrs

from lmloom._errors import LmloomError
from lmloom._toml.parse import LARGEST, parse_toml

Key = tuple[str | int, ...]
"""The way to a value, such as ("regularizer", 0, "rate")."""


@attrs.frozen
class Layer:
    """The values that one file, dict, preset or command line contributes.

    `role` tells what a user wrote from what lmloom supplies, and from the changes of a variant.
    """

    label: str
    table: Mapping[Any, Any]
    folder: Path = Path()
    role: Literal["user", "supplied", "variant"] = attrs.field(default="user", kw_only=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open(encoding="utf-8-sig") as file:
                return cls(str(path), parse_toml(file.read(LARGEST + 1)), path.parent)
        except OSError as error:
            raise LmloomError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeError:
            raise LmloomError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except ValueError as error:
            raise LmloomError(f"{path} is not valid TOML: {error}") from None

    def at(self, key: Key) -> Any:
        return functools.reduce(operator.getitem, key, self.table)

    def depth(self, key: Key) -> int:
        """How many steps of `key` this layer can follow.

        A name stands for a table with that type, and a lone part for a list of one.
        """
        value: Any = self.table
        for depth, step in enumerate(key):
            is_name = isinstance(value, str | type)
            is_part = is_name or (isinstance(value, Mapping) and "type" in value)
            if isinstance(value, list | tuple):
                value = dict(enumerate(value))
            elif (step == "type" and is_name) or (step == 0 and is_part):
                value = {step: value}
            if not isinstance(value, Mapping) or step not in value:
                return depth
            value = value[step]
        return len(key)


@attrs.frozen
class Origins:
    """Layers from the weakest to the strongest, and the one that an error's heading names."""

    layers: Sequence[Layer]
    main: Layer = attrs.field(default=attrs.Factory(lambda self: self.layers[-1], takes_self=True))

    def of(self, key: Key) -> Layer:
        return max(reversed(self.layers), key=lambda layer: layer.depth(key))

    def place(self, key: Key) -> str:
        """A key as users write it, and its layer unless that is the main one."""
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in key)[1:]
        layer = self.of(key)
        elsewhere = layer is not self.main and layer.depth(key) == len(key)
        return f"{name} ({layer.label})" if elsewhere else name
