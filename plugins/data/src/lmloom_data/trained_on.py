"""The share of some data that a run was trained on.

The cache keeps a bounded sample of the hashes of what was trained on, under its fingerprint. So the
training files may move or go, and they are read again only if the cache has been pruned.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lmloom_data.cache import Memo
from lmloom_data.hashes import UNIT, Kind, Table, hash_limit, is_closed, is_natural
from lmloom_data.splits import TextSplit, Unlabelled
from lmloom_data.token_files import Portion

_MOST = 2**17  # hashes of each kind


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


def sampled_hashes(portions: list[Portion], unlabelled: Unlabelled | None) -> Memo:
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


def share_in(sample: Memo, portions: Collection[Portion]) -> float:
    """Find the share of a split that lies in the data whose hashes were sampled."""
    sizes = (portion.size * _share_of_portion(portion, *sample) for portion in portions)
    return sum(sizes) / max(sum(portion.size for portion in portions), 1)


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
