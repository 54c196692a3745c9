"""The share of some data that a run was trained on.

The cache keeps a bounded sample of the hashes of what was trained on, under its fingerprint. So the
training files may move or go, and they are read again only if the cache has been pruned.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from lmloom._data.corpus import find_splits, fingerprints, split_of
from lmloom._data.memos import Memo, remembered
from lmloom._data.mixture import MixedSplit, Mixture, leaves
from lmloom._data.overlap import UNIT, Kind, Table, hash_limit, is_closed, is_natural
from lmloom._data.spans import size_of, without
from lmloom._data.splits import SPLITS, Split, TextSplit, Unlabelled, fractions_of
from lmloom._data.token_files import IdSplit
from lmloom._errors import LmloomError
from lmloom._interfaces.data import Data
from lmloom._interfaces.source import Files

MOST = 2**17  # hashes of each kind

Splits = Mapping[str, Split]


@attrs.frozen
class Training:
    """What a run trained on: its `[data]`, and the `fingerprints` that its splits had."""

    data: Data
    fingerprints: Mapping[str, str]

    def remember(self, splits: Splits) -> None:
        """While the splits are at hand, so that evaluating does not have to read them."""
        self._held_out_shares(lambda: splits)

    def share_of_split(self, name: str) -> float:
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(LmloomError):
            return self._held_out_shares(functools.cache(self._splits)).get(name, 0)
        return 0

    def share_of_files(self, files: Files, reader: Data) -> float:
        with warnings.catch_warnings(action="ignore"):  # The evaluation has given them.
            split = split_of(files, reader)
            for name in SPLITS[1:]:
                if self.fingerprints.get(name) == split.fingerprint:
                    return self.share_of_split(name)
            with contextlib.suppress(LmloomError):
                return _share(split, *self._sample(self._splits), named=True)
        # With neither the sample nor the files, the whole training text is still known.
        digest = self.fingerprints["train"].partition("[")[0]
        is_same = split.fingerprint.partition("[")[0] == digest
        return float(1 - sum(fractions_of(self.data))) if is_same else 0

    def share_of_held_out(self, fingerprint: str, split: Callable[[], Split]) -> float:
        """Of what a later run holds out. As in this run's own splits, a toy task does not count."""
        for name in SPLITS[1:]:
            if self.fingerprints.get(name) == fingerprint:
                return self.share_of_split(name)

        def share() -> Memo:
            facts, arrays = self._sample(self._splits)
            return 0 if facts["closed"] else _share_of_parts(split(), facts, arrays), {}

        question = "held out later", sorted(self.fingerprints.items()), self._unused, fingerprint
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(LmloomError):
            return float(remembered(question, share)[0])
        return 0

    def _splits(self) -> Splits:
        if fingerprints(splits := find_splits(self.data)) != self.fingerprints:
            raise LmloomError("the data has changed since training")
        return splits

    @property
    def _unused(self) -> list[str]:
        sources = self.data.sources if isinstance(self.data, Mixture) else ()
        return [source.name for source in sources if not source.weight]

    def _sample(self, splits: Callable[[], Splits]) -> Memo:
        def sampled() -> Memo:
            train = (found := splits())["train"]
            parts = train.parts if isinstance(train, MixedSplit) else {"": train}
            used = [part for name, part in parts.items() if name not in self._unused]
            return _sampled(used, found.get("unlabelled"))

        trained = [self.fingerprints.get(name) for name in ("train", "unlabelled")]
        return remembered(("trained on", len(Kind), trained, self._unused), sampled)

    def _held_out_shares(self, splits: Callable[[], Splits]) -> dict[str, float]:
        def shares() -> Memo:
            sample, found = self._sample(splits), {}
            repeats = any(isinstance(p, TextSplit) and p.repeats for p in leaves(splits()["train"]))
            kept_copies = self.data.held_out_copies == "keep" or repeats
            for name in splits().keys() & SPLITS[1:] if kept_copies else ():
                found[name] = _share_of_parts(splits()[name], *sample)
            return found, {}

        settings = self._unused, self.data.held_out_copies
        question = "held out", sorted(self.fingerprints.items()), settings
        found: dict[str, float] = remembered(question, shares)[0]
        return found


def _share_of_parts(split: Split, facts: Any, arrays: Mapping[str, Any]) -> float:
    sizes = (p.size * _share(p, facts, arrays, named=_is_named(p)) for p in leaves(split))
    return sum(sizes) / max(split.size, 1)


def _is_named(split: Split) -> bool:
    return isinstance(split, TextSplit | IdSplit) and split.is_named


def _wholes(split: Split) -> Iterable[tuple[str, int, int]]:
    """The digest of each file of ids, or of all the text, its size, and how much a split has."""
    if isinstance(split, IdSplit):
        for file, span in split.extents():
            yield file.digest, len(file.ids), len(file.ids) - size_of(without([span], split.spans))
    elif isinstance(split, TextSplit):
        yield split.whole.digest, split.whole.statistics.bytes, split.size


class _Lowest:
    """The lowest of some hashes, which are all those up to `limit`, and how often each occurs."""

    def __init__(self, limit: int) -> None:
        self.limit, self.hashes = limit, np.empty(0, np.uint64)
        self.counts: Any = np.empty(0)
        self._waiting: list[Any] = []

    def add(self, hashes: Any) -> None:
        self._waiting.append(hashes[hashes <= np.uint64(self.limit)])
        if sum(map(len, self._waiting)) > MOST:
            self.settle()

    def settle(self) -> None:
        every = np.concatenate([self.hashes, *self._waiting])
        weights = np.concatenate([self.counts, np.ones(len(every) - len(self.counts))])
        hashes, which = np.unique(every, return_inverse=True)
        self.hashes, self.counts = hashes[:MOST], np.bincount(which, weights)[:MOST]
        self.limit, self._waiting = int(self.hashes[-1]) if len(hashes) > MOST else self.limit, []


def _sampled(parts: list[Split], unlabelled: Split | None) -> Memo:
    texts = [part for part in parts if isinstance(part, TextSplit)]
    largest = max((part.whole.statistics.bytes for part in texts), default=0)
    lowest = {kind: _Lowest(2**64 - 1) for kind in Kind}
    lowest[Kind.SHINGLE].limit = int(hash_limit(largest)) - 1
    for block in (block for part in texts for block in part.units()):
        for kind, sample in lowest.items():
            sample.add(block["hash"][block["kind"] == kind])
    if isinstance(unlabelled, Unlabelled):
        keys = np.fromiter(map(unlabelled.key, unlabelled.texts()), np.uint64)
        lowest[Kind.EXAMPLE].add(keys)
        lowest[Kind.PROMPT].add(keys)
    arrays: dict[str, Any] = {}
    for kind, sample in lowest.items():
        sample.settle()
        arrays |= {kind.name: sample.hashes, f"{kind.name} counts": sample.counts.astype(np.uint32)}
    rows = [own for part in texts if len(own := part.keys())]
    facts = {
        "limits": [lowest[kind].limit for kind in Kind],
        "rows": sum(map(len, rows)),
        "closed": any(map(is_closed, rows)),
        "wholes": {digest: own / size for part in parts for digest, size, own in _wholes(part)},
    }
    return facts, arrays


def _share(split: Split, facts: Any, arrays: Mapping[str, Any], *, named: bool) -> float:
    """By the digests of named files if they are known, or else by the kind that finds the most."""
    wholes = list(_wholes(split)) if named else []
    if known := sum(facts["wholes"].get(digest, 0) * own for digest, _, own in wholes):
        return float(known / sum(own for *_, own in wholes))
    if not isinstance(split, TextSplit):
        return 0
    limits = np.array(facts["limits"], np.uint64)
    limits[Kind.SHINGLE] = min(limits[Kind.SHINGLE], hash_limit(split.whole.statistics.bytes) - 1)
    blocks, sizes = [np.empty(0, UNIT)], np.zeros(len(Kind))
    for block in split.units():
        blocks.append(block[block["hash"] <= limits[block["kind"]]])
        sizes += np.bincount(block["kind"], block["size"], len(Kind))
        if sum(map(len, blocks)) > 4 * MOST:  # A large text is sampled more thinly still.
            limits //= np.uint64(2)
            blocks = [each[each["hash"] <= limits[each["kind"]]] for each in blocks]
    units, shares = np.concatenate(blocks), [0.0]
    for kind in Kind:
        if len(own := units[units["kind"] == kind]) and len(arrays[kind.name]):
            weights = np.ones(len(own)) if kind == Kind.SHINGLE else own["size"]
            # Shingles stand for all of a text, and the other kinds for the bytes that they cover.
            cover = 1 if kind == Kind.SHINGLE else min(sizes[kind] / split.size, 1)
            found = weights[_were_trained_on(own, kind, facts, arrays)]
            shares.append(cover * found.sum() / max(weights.sum(), 1))
    return float(max(shares))


def _were_trained_on(units: Table, kind: Kind, facts: Any, arrays: Mapping[str, Any]) -> Any:
    hashes = arrays[kind.name]
    places = np.searchsorted(hashes, units["hash"]) % len(hashes)
    trained = np.where(hashes[places] == units["hash"], arrays[f"{kind.name} counts"][places], 0)
    _, which, counts = np.unique(units["hash"], return_inverse=True, return_counts=True)
    if facts["closed"]:  # Its examples recur by nature, but they are all that there is to it.
        return (trained > 0) & (kind == Kind.EXAMPLE)
    return (trained > 0) & ~is_natural(units, counts[which], trained, facts["rows"])
