"""From a `[data]` table of any kind to its splits, and from running text to its tokens."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import attrs

from lmloom._data.cache import cached
from lmloom._data.chunks import Chunk, chunks
from lmloom._data.copies import without_copies, without_held_out_files
from lmloom._data.memos import size_on_disk
from lmloom._data.mixture import MixedSplit, Mixture, leaves
from lmloom._data.scan import Scans
from lmloom._data.splits import SPLITS, Split, TextSplit, text_split, unlabelled_split
from lmloom._data.token_files import IdSplit, TokenFiles, holds_ids, id_split, id_statistics
from lmloom._data.tokenising import job_for, text_job
from lmloom._data.tokens import Tokens
from lmloom._interfaces.data import Data, Document
from lmloom._interfaces.example import ExampleData
from lmloom._interfaces.preset import Statistics
from lmloom._interfaces.source import Files, Source
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._runtime.console import Console

RunningText = Tokens | dict[str, Tokens]
"""That of a mixture is by source."""


def statistics_of(data: Data, scans: Scans) -> Statistics:
    data = without_held_out_files(data)
    if isinstance(data, Mixture):
        each = [attrs.asdict(statistics_of(source.data, scans)) for source in data.sources]
        return Statistics(**{name: sum(own[name] for own in each) for name in each[0]})
    if isinstance(data, TokenFiles):
        return id_statistics(data)
    return scans.of(data, data.train).statistics


def find_split(data: Data, name: str, scans: Scans | None = None) -> Split | None:
    """The split of that name, if there is one. Only `find_splits` takes copies out of training."""
    return _split(without_held_out_files(data), name, scans or Scans(hashed=False))


def _split(data: Data, name: str, scans: Scans) -> Split | None:
    wanted = getattr(data, name)
    if isinstance(data, Mixture) and (name == "train" or not isinstance(wanted, Files)):
        parts = {
            source.name: split
            for source in data.sources
            for reader in [data.reader_of(source, statistics_of(source.data, scans).bytes)]
            if (split := _split(reader, name, scans))
        }
        return MixedSplit(parts) if parts else None
    if not wanted:
        return None
    if ids := _reader_of_ids(data, wanted):
        return id_split(attrs.evolve(ids, **{name: wanted}), name)
    return text_split(data, name, scans)


def _reader_of_ids(data: Data | None, wanted: Files | float) -> TokenFiles | None:
    """Text may be held out for a model that learns from ids."""
    if isinstance(data, TokenFiles) and (wanted is data.train or not isinstance(wanted, Files)):
        return data
    if isinstance(data, TokenFiles | Mixture) and isinstance(wanted, Files):
        first = wanted.sources()[0]
        reader = data.reader_for(first) if isinstance(data, Mixture) else data
        if isinstance(reader, TokenFiles) and holds_ids(first):
            return attrs.evolve(reader, validation_half=data.validation_half)
    return None


def find_splits(data: Data | None, scans: Scans | None = None) -> dict[str, Split]:
    if data is None:
        return {}
    data, scans = without_held_out_files(data), scans or Scans()
    splits = {name: split for name in SPLITS if (split := _split(data, name, scans))}
    held_out = {name: splits[name] for name in SPLITS[1:] if name in splits}
    if isinstance(data, ExampleData) and data.unlabelled:
        splits["unlabelled"] = unlabelled_split(data, data.unlabelled)
    splits["train"] = _read_together(splits["train"], held_out.values())
    if data.validation_half and "validation" in held_out:  # Neither half is trained on.
        both = _split(attrs.evolve(data, validation_half=None), "validation", scans)
        held_out["validation"] = both or held_out["validation"]
    for name in splits.keys() - held_out if data.held_out_copies == "remove" else ():
        splits[name] = without_copies(splits[name], held_out.values())
    return splits


def _read_together(train: Split, held_out: Collection[Split]) -> Split:
    """Held-out text that is spread through the training files needs no pass of its own."""
    if isinstance(train, MixedSplit):
        return MixedSplit({name: _read_together(p, held_out) for name, p in train.parts.items()})
    if not isinstance(train, TextSplit) or isinstance(train.data, ExampleData):
        return train
    texts = (part for split in held_out for part in leaves(split) if isinstance(part, TextSplit))
    return attrs.evolve(train, beside=[part for part in texts if part.whole is train.whole])


def split_of(files: Files, data: Data) -> Split:
    """All of some files that are no split of `data`, read as it would read them."""
    if ids := _reader_of_ids(data, files):
        return id_split(attrs.evolve(ids, test=files), "test")
    whole = Scans().of(data, files)
    return TextSplit("test", data, whole, [(0, whole.statistics.bytes)])


def fingerprints(splits: Mapping[str, Split]) -> dict[str, str]:
    return {name: split.fingerprint for name, split in splits.items()}


def tokens_of(
    split: Split, tokenizer: Tokenizer, console: Console, scratch: Path | None = None
) -> RunningText:
    def own(split: Split) -> Tokens:
        assert isinstance(split, TextSplit | IdSplit)
        job = split.job(tokenizer) if isinstance(split, IdSplit) else text_job(split, tokenizer)
        return cached(job, console, scratch)

    if isinstance(split, MixedSplit):
        return {name: own(part) for name, part in split.parts.items()}
    return own(split)


def tokens_in(
    files: Files, data: Data | None, tokenizer: Tokenizer, console: Console, scratch: Path
) -> RunningText:
    """Of files that are no split. They are read only once."""
    if ids := _reader_of_ids(data, files):
        return tokens_of(
            id_split(attrs.evolve(ids, test=files), "test"), tokenizer, console, scratch
        )
    sources = files.sources()

    def by_file() -> Iterator[tuple[str, Chunk]]:
        return (("", chunk) for chunk in chunks(documents_in(sources, data)))

    job = job_for(by_file, tokenizer, "files", "the text", str(files), size_on_disk(sources), 1)
    return cached(job, console, scratch)


def documents_in(sources: list[Source], data: Data | None) -> Iterator[Document]:
    """With no reader they are plain text."""
    return data.read(sources) if data else (source.blocks() for source in sources)


def size_of(text: RunningText) -> int:
    return len(text) if isinstance(text, Tokens) else sum(map(len, text.values()))
