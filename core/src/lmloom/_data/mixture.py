"""Several sources of running text, each with its share of the tokens."""

import collections
import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

from lmloom._config.spec import Spec
from lmloom._data.splits import Split
from lmloom._data.token_files import TokenFiles
from lmloom._errors import LmloomError
from lmloom._interfaces.data import Data, Document
from lmloom._interfaces.example import ExampleData
from lmloom._interfaces.part import inline, option
from lmloom._interfaces.source import Files, Source
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._registry.catalog import DEFAULT

_HELD_OUT_BYTES = 200_000
_SHARED = ("validation", "test", "held_out_from")


def _own(name: str, **bounds: float) -> Any:
    return option(None, f"Its own `{name}`, in place of the mixture's.", **bounds)


@attrs.frozen(kw_only=True)
class Ingredient:
    """A `[data]` table, with a name and a weight."""

    name: str = option(attrs.NOTHING, "Its figures are reported under this.")
    weight: float = option(1.0, "Its share of the tokens is this over the sum.", at_least=0)
    validation: Files | float | None = _own("validation", at_least=0, below=1)
    test: Files | float | None = _own("test", at_least=0, below=1)
    held_out_from: Literal["auto", "end", "each", "shuffled"] | None = _own("held_out_from")
    data: Data = inline(DEFAULT)

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+", self.name):
            raise ValueError("a source's name is made of letters, digits, - and _")
        if isinstance(self.data, ExampleData | Mixture):
            raise ValueError("a source is running text or ids. Examples cannot be mixed by weight.")
        if self.data.pack or self.data.validation_half or not self.data.stream:
            raise ValueError("stream, pack and validation_half are set for the whole mixture")
        if self.data.max_length or self.data.too_long != "refuse":
            raise ValueError("max_length and too_long are set for the whole mixture")
        if self.data.held_out_copies != "remove":
            raise ValueError("held_out_copies is set for the whole mixture")


@attrs.frozen(kw_only=True)
class Mixture(Data):
    """Sources of running text, mixed by weight. A fraction to hold out is cut from each."""

    train: Files = attrs.field(default=Files(), init=False, repr=False)
    validation: Literal["auto"] | Files | float = option(  # type: ignore[assignment]
        "auto", 'Files, or a fraction. "auto" is a tenth, or 200 kB.', at_least=0, below=1
    )
    sources: tuple[Ingredient, ...] = option(attrs.NOTHING, "Each a [data] table, with a `name`.")

    def __attrs_post_init__(self) -> None:
        if not all(isinstance(source, Ingredient) for source in self.sources):
            raise ValueError('give a mixture as a table: {"type": "mixture", "sources": [...]}')
        if not any(source.weight for source in self.sources):
            raise ValueError("a mixture needs a source with a weight above 0")
        names = collections.Counter(source.name for source in self.sources)
        if (commonest := names.most_common(1)[0])[1] > 1:
            raise ValueError(f'two sources are named "{commonest[0]}"')
        for name in ("validation", "test"):
            owners = [source for source in self.sources if getattr(source, name)]
            if owners and isinstance(getattr(self, name), Files):
                raise ValueError(f"give {name} files for the whole mixture or for its sources")

    @classmethod
    def law_examples(cls) -> Iterable["Mixture"]:
        return [cls(sources=(Ingredient(name="ids", data=TokenFiles(train="input.bin")),))]

    @property
    def shares(self) -> dict[str, float]:
        total = sum(source.weight for source in self.sources)
        return {source.name: source.weight / total for source in self.sources}

    def reader_of(self, source: Ingredient, size: int) -> Data:
        """With what it holds out, given the `size` of its text."""
        options = {name: getattr(self, name) for name in _SHARED}
        options = {
            name: 0 if isinstance(value, Files) else value for name, value in options.items()
        }
        if self.validation == "auto":
            options["validation"] = float(f"{min(0.1, _HELD_OUT_BYTES / size):.1g}")
        options |= {name: own for name in _SHARED if (own := getattr(source, name)) is not None}
        try:
            return attrs.evolve(source.data, validation_half=self.validation_half, **options)
        except ValueError as error:
            raise LmloomError(f'source "{source.name}": {error}') from None

    def reader_for(self, file: Source) -> Data | None:
        """That of the first source which has files of its kind."""
        for source in self.sources:
            kin = [Source(str(pattern)) for pattern in source.data.train.patterns]
            with contextlib.suppress(LmloomError):  # They may have gone since training.
                kin += source.data.train.sources()
            if file.suffix in {each.suffix for each in kin} - {""}:
                return source.data
        return None

    def read(self, sources: Sequence[Source]) -> Iterator[Document]:
        """Files that belong to no source, such as those to evaluate on."""
        for file in sources:
            yield from reader.read([file]) if (reader := self.reader_for(file)) else [file.blocks()]

    def conflicts(self, spec: Spec) -> Iterable[str]:
        if spec.optimizer and spec.optimizer.full_batch:
            yield "an optimizer that takes all of the data in each step cannot weigh its sources"


@attrs.frozen
class MixedSplit(Split):
    """Nothing here depends on the weights."""

    parts: Mapping[str, Split]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def fingerprint(self) -> str:
        each = " ".join(part.fingerprint for part in self.parts.values())
        return hashlib.sha256(each.encode()).hexdigest()

    def passages(self, tokenizer: Tokenizer) -> Iterator[str]:
        return (text for part in self.parts.values() for text in part.passages(tokenizer))

    def sample(self, among: int | None = None) -> Iterable[str]:
        return [text for part in self.parts.values() for text in part.sample(self.size)]

    def refuse_if_empty(self) -> None:
        for part in self.parts.values():
            part.refuse_if_empty()


def leaves(split: Split) -> list[Split]:
    """The parts of a mixture, or else the split itself."""
    return list(split.parts.values()) if isinstance(split, MixedSplit) else [split]
