"""Where a model comes from, other than a run folder."""

from __future__ import annotations

import abc
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Self

from lmloom._interfaces.part import Part
from lmloom._interfaces.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lmloom._api.model import Model


class ModelSource(Part):
    """Makes "NAME:anything" work wherever a MODEL does. Implement `open`."""

    kind = "model_source"

    @abc.abstractmethod
    def open(self, name: str) -> Model:
        """The model called `name`, which is what follows the colon. Raise `LmloomError` if none.

        Weights that it gives to `lmloom.build` are narrowed at once, if the user asks for that.
        """

    def tokenizer(self, name: str) -> Tokenizer:
        """That model's tokenizer. Override it if one can be had without the weights."""
        return self.open(name).tokenizer


class ModelName(str):
    """The type of an option that names a model: a run folder, or "source:name".

    In a model's spec it also remembers the weights that it meant, and `lmloom.load` refuses others.
    """

    _fingerprint: str | None = None

    @classmethod
    def parse(cls, value: str | os.PathLike[str], folder: Path = Path()) -> Self:
        """With any path in `value` made absolute, from `folder`."""
        if isinstance(value, cls) and value._fingerprint:
            return value
        whole = cls(os.fspath(value))
        source, name = ("", whole) if (folder / whole).exists() else whole.parts
        path = (folder / os.path.expanduser(name)).absolute()
        if not source:
            return cls(path)
        return cls(f"{source}:{path}") if name and path.is_dir() else whole

    @property
    def parts(self) -> tuple[str, str]:
        """The source, which is "" for a run folder, and the rest. One letter is a drive."""
        match = re.fullmatch(r"(\w[\w.-]+):(.*)", self)
        return (match[1], match[2]) if match else ("", str(self))
