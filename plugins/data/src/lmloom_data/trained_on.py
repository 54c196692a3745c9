"""The share of some data that a run was trained on.

The cache keeps a bounded sample of the hashes of what was trained on, under its fingerprint. So the
training files may move or go, and they are read again only if the cache has been pruned.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

import lmloom
from lmloom_data.cache import Memo, remembered
from lmloom_data.cuts import fractions_of
from lmloom_data.hashes import UNIT, Kind, Table, hash_limit, is_closed, is_natural
from lmloom_data.splits import HELD_OUT, TextSplit, Unlabelled

if TYPE_CHECKING:
    from lmloom_data.corpus import FileCorpus, FileSplit, Portion

_MOST = 2**17  # hashes of each kind


@attrs.frozen
class Training:
    """What a run trained on: a `corpus` whose splits had these `fingerprints` at the time."""

    corpus: FileCorpus
    fingerprints: Mapping[str, str]

    def share_of(self, split: FileSplit) -> float:
        """Find the share of any split. A toy task counts only in files that are no split."""
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(lmloom.LmloomError):
            for name in HELD_OUT:
                if self.fingerprints.get(name) == split.fingerprint:
                    return self._own_share(name)
            if split.name not in HELD_OUT:
                return _share(split, self._sample())

            def share() -> Memo:
                sample = self._sample()
                return 0 if sample[0]["closed"] else _share(split, sample), {}

            return float(remembered(("held out later", self._key, split.fingerprint), share)[0])
        # With neither the sample nor the files, the whole training text is still known.
        digests = {own.partition("[")[0] for own in (self.fingerprints["train"], split.fingerprint)}
        if split.name in HELD_OUT or len(digests) > 1:
            return 0
        return float(1 - sum(fractions_of(self.corpus.data)))

    def held_out_shares(self) -> dict[str, float]:
        """Find the share of each of the run's own held-out splits, and remember the sample."""

        def shares() -> Memo:
            sample = self._sample()
            names = HELD_OUT if self._unchanged().keeps_copies() else ()
            splits = filter(None, map(self.corpus.split, names))
            return {split.name: _share(split, sample) for split in splits}, {}

        question = "held out", self._key, self.corpus.data.held_out_copies
        found: dict[str, float] = remembered(question, shares)[0]
        return found

    def _own_share(self, name: str) -> float:
        with contextlib.suppress(lmloom.LmloomError):
            return self.held_out_shares().get(name, 0)
        return 0

    @property
    def _unused(self) -> list[str]:
        return [name for name, share in self.corpus.shares.items() if not share]

    @property
    def _key(self) -> object:
        return sorted(self.fingerprints.items()), self._unused

    def _unchanged(self) -> FileCorpus:
        if self.corpus.fingerprints() != self.fingerprints:
            raise lmloom.LmloomError("the data has changed since training")
        return self.corpus

    def _sample(self) -> Memo:
        def sampled() -> Memo:
            portions = self._unchanged().train.portions
            used = [portion for name, portion in portions.items() if name not in self._unused]
            return _sampled(used, self.corpus.unlabelled)

        trained = [self.fingerprints.get(name) for name in ("train", "unlabelled")]
        return remembered(("trained on", len(Kind), trained, self._unused), sampled)


def _share(split: FileSplit, sample: Memo) -> float:
    portions = split.portions.values()
    sizes = (portion.size * _share_of_portion(portion, *sample) for portion in portions)
    return sum(sizes) / max(split.size, 1)


class _Lowest:
    """The lowest of some hashes, which are all those up to `limit`, and how often each occurs."""

    def __init__(self, limit: int) -> None:
        self.limit, self.hashes = limit, np.empty(0, np.uint64)
        self.counts: Any = np.empty(0)
        self._waiting: list[Any] = []

    def add(self, hashes: Any) -> None:
        self._waiting.append(hashes[hashes <= np.uint64(self.limit)])
        if sum(map(len, self._waiting)) > _MOST:
            self.settle()

    def settle(self) -> None:
        every = np.concatenate([self.hashes, *self._waiting])
        weights = np.concatenate([self.counts, np.ones(len(every) - len(self.counts))])
        hashes, which = np.unique(every, return_inverse=True)
        self.hashes, self.counts = hashes[:_MOST], np.bincount(which, weights)[:_MOST]
        self._waiting = []
        if len(hashes) > _MOST:
            self.limit = int(self.hashes[-1])


def _sampled(portions: list[Portion], unlabelled: Unlabelled | None) -> Memo:
    """The lowest hashes of each kind in the training data, and the facts needed to use them."""
    texts = [part for part in portions if isinstance(part, TextSplit)]
    largest = max((part.whole.statistics.bytes for part in texts), default=0)
    lowest = {kind: _Lowest(2**64 - 1) for kind in Kind}
    lowest[Kind.SHINGLE].limit = int(hash_limit(largest)) - 1
    for block in (block for part in texts for block in part.units()):
        for kind, sample in lowest.items():
            sample.add(block["hash"][block["kind"] == kind])
    if unlabelled:
        keys = np.fromiter(unlabelled.input_keys(), np.uint64)
        lowest[Kind.EXAMPLE].add(keys)
        lowest[Kind.PROMPT].add(keys)
    arrays: dict[str, Any] = {}
    for kind, sample in lowest.items():
        sample.settle()
        arrays |= {kind.name: sample.hashes, f"{kind.name} counts": sample.counts.astype(np.uint32)}
    rows = [keys for keys in (part.keys() for part in texts) if len(keys)]
    facts = {
        "limits": [lowest[kind].limit for kind in Kind],
        "rows": sum(map(len, rows)),
        "closed": any(map(is_closed, rows)),
        "wholes": {digest: own / size for part in portions for digest, size, own in part.wholes()},
    }
    return facts, arrays


def _share_of_portion(split: Portion, facts: Any, arrays: Mapping[str, Any]) -> float:
    """Go by the digests of named files if they are known, or else by the kind that finds most."""
    wholes = split.wholes() if split.is_named else []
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
        if sum(map(len, blocks)) > 4 * _MOST:  # A large text is sampled more thinly still.
            limits //= np.uint64(2)
            blocks = [kept[kept["hash"] <= limits[kept["kind"]]] for kept in blocks]
    units, shares = np.concatenate(blocks), [0.0]
    for kind in Kind:
        own = units[units["kind"] == kind]
        if len(own) and len(arrays[kind.name]):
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
