"""Data that is mixed from several other `[data]` tables."""

from __future__ import annotations

import abc
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import attrs

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.data import Data, Document
from lmloom._interfaces.loader import Dataset, Loader
from lmloom._interfaces.part import options_of
from lmloom._interfaces.source import Files, Source

if TYPE_CHECKING:
    from lmloom._config.spec import Spec

_OF_THE_WHOLE = ("stream", "pack", "validation_half", "max_length", "too_long", "held_out_copies")


@attrs.frozen(kw_only=True)
class MixedData(Data):
    """Mixes sources of running text or of ids. Implement `readers`, `shares` and `batches`.

    Each source holds out what its own table says, and none is trained on what any holds out.
    """

    train: Files = attrs.field(default=Files(), init=False, repr=False)
    validation: Files | float = attrs.field(default=0.1, init=False, repr=False)
    test: Files | float = attrs.field(default=0.0, init=False, repr=False)
    held_out_from: Literal["auto", "end", "each", "shuffled"] = attrs.field(
        default="auto", init=False, repr=False
    )

    def __attrs_post_init__(self) -> None:
        defaults = options_of(Data)
        for name, reader in self.readers().items():
            if not re.fullmatch(r"[\w-]+", name):
                raise ValueError(f'"{name}": a source\'s name is made of letters, digits, - and _')
            if reader.has_examples or isinstance(reader, MixedData):
                raise ValueError(
                    f'source "{name}": a source is running text or ids. Examples cannot be mixed '
                    "by weight."
                )
            for key in _OF_THE_WHOLE:
                if getattr(reader, key) != defaults[key].default:
                    raise ValueError(f'source "{name}": {key} is set for the whole mixture')

    @abc.abstractmethod
    def readers(self) -> Mapping[str, Data]:
        """Give the table of each source, under the name by which its figures are reported."""

    @property
    @abc.abstractmethod
    def shares(self) -> Mapping[str, float]:
        """Each source's share of the targets of a whole run. One with 0 is only validated on."""

    @abc.abstractmethod
    def batches(
        self, datasets: Mapping[str, Dataset], loader: Loader, rows: int, steps: int, seed: int
    ) -> Callable[[int], Batch]:
        """Do what `Loader.build` does, for the dataset of each source and the spec's `loader`."""

    def sized(self, name: str, reader: Data, size: int) -> Data:
        """Adjust a source's table to its `size` in bytes, as to hold out less of a large one."""
        return reader

    def reader_for(self, file: Source) -> Data | None:
        """Find the first source that has files with the same suffix."""
        for reader in self.readers().values():
            known = [Source(str(pattern)) for pattern in reader.train.patterns]
            with contextlib.suppress(LmloomError):  # They may have gone since training.
                known += reader.train.sources()
            if file.suffix and any(source.suffix == file.suffix for source in known):
                return reader
        return None

    def read(self, sources: Sequence[Source]) -> Iterator[Document]:
        """Read files that belong to no source, such as those to evaluate on."""
        for file in sources:
            reader = self.reader_for(file)
            yield from reader.read([file]) if reader else [file.blocks()]

    def conflicts(self, spec: Spec) -> Iterable[str]:
        if spec.optimizer and spec.optimizer.full_batch:
            yield "an optimizer that takes all of the data in each step cannot weigh its sources"
