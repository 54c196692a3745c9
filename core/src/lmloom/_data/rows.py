"""Examples as a head lays them out. In a shard each row is one record of 32-bit words."""

import array
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from lmloom._config.serialize import identity_of
from lmloom._data.cache import PIECE, Job, Piece, key_of
from lmloom._data.fitting import Fitted, Fitter
from lmloom._data.lengths import Limit
from lmloom._data.tokenising import described, tokenizer_key
from lmloom._data.tokens import Ids, Shard, counted_targets
from lmloom._errors import LmloomError
from lmloom._interfaces.conversation import Conversation
from lmloom._interfaces.example import Example
from lmloom._interfaces.head import Framing, Head

_TOKENISED_AT_ONCE = 1024  # examples
_OVERHEAD = 300  # bytes of memory that an example costs beside its text


class StoredRow(NamedTuple):
    ids: Ids
    places: Ids
    targets: NDArray[Any]
    prefix: int
    windows: Ids
    """[windows, 3], as in `Fitted`."""

    @classmethod
    def of(cls, record: Ids) -> "StoredRow":
        length, count, prefix, windows, is_float, dimensions = record[:6].tolist()
        sizes = [6, dimensions, length, count, 3 * windows]
        _, shape, ids, places, plan, targets = np.split(record, [*itertools.accumulate(sizes)])
        typed = targets.view(np.float32 if is_float else np.int32).reshape(shape.tolist())
        return cls(ids, places, typed, prefix, plan.reshape(-1, 3))


@attrs.frozen
class Framer:
    """Turns examples into a shard, whose "rows" says how many each has.

    Its "excessive" has the length of each that is too long, and otherwise 0. Its "lengths",
    "targets" and "cut" describe each row.
    """

    head: Head
    framing: Framing
    limit: Limit

    def __call__(self, examples: Sequence[Example]) -> Shard:
        words, classes, floats, turns = array.array("i"), array.array("i"), 0, 0
        names = "rows", "excessive", "ends", "lengths", "targets", "cut"
        columns = {name: array.array("i") for name in names}
        for example, rows, excessive, windows in self._fitted(examples):
            columns["rows"].append(len(rows))
            columns["excessive"].append(excessive)
            if rows and isinstance(example, Conversation):
                turns += len(example.messages) + sum(map(len, example.answers))
            for ids, places, given, prefix, cut in rows:
                targets = np.array(given)
                floats += (is_float := bool(targets.size and targets.dtype.kind == "f"))
                header = len(ids), len(places), prefix, len(windows), is_float, targets.ndim
                words.extend(itertools.chain(header, targets.shape, ids, places, *windows))
                words.frombytes(raw := targets.astype("f" if is_float else "i").tobytes())
                if not (is_float or self.head.has_own_loss):
                    classes.frombytes(raw)
                columns["ends"].append(len(words))
                columns["lengths"].append(len(ids))
                columns["targets"].append(len(targets))
                columns["cut"].append(bool(cut))
        known = np.asarray(classes)
        counts = counted_targets(np.bincount(known[known >= 0]))
        arrays = {name: np.asarray(column) for name, column in columns.items()}
        totals = {"tokens": sum(columns["lengths"]), "floats": floats, "turns": turns}
        return Shard(np.asarray(words), arrays | counts, totals)

    def _fitted(self, examples: Sequence[Example]) -> Iterator[Fitted]:
        fit = Fitter(self.head, self.framing, self.limit.too_long)
        for start in range(0, len(examples), _TOKENISED_AT_ONCE):
            group = examples[start : start + _TOKENISED_AT_ONCE]
            texts = [self._texts(example) for example in group]
            encoded = iter(self.framing.tokenizer.tokenize_many([t for own in texts for t in own]))
            for example, own in zip(group, texts, strict=True):
                try:
                    yield fit(example, [list(ids) for ids in itertools.islice(encoded, len(own))])
                except ValueError as error:  # As `float` raises for a target that is no number.
                    raise LmloomError(f"{example.place()}: {error}") from error

    def _texts(self, example: Example) -> Sequence[str]:
        if (texts := self.head.texts(example)) is None:
            raise LmloomError(
                f"{example.place()}: {len(example.texts)} texts and {len(example.targets)} "
                f"targets make no example for a head that predicts {self.head.outputs}"
            )
        return texts

    def job(self, examples: Sequence[Example], split: str, files: str) -> Job:
        """Edited code shows in its plugin's source or, for a bare class, in a piece's first row."""
        tokenizer = self.framing.tokenizer
        framing = attrs.evolve(self.framing, tokenizer=None)  # type: ignore[arg-type]
        identity = identity_of(self.head), framing, self.limit.too_long
        own, found, start = tokenizer_key(tokenizer), [], 0
        for count, size, digest in _runs(examples):
            probe = self(examples[start : start + 1]).values[:].tolist()
            found.append((key_of(identity, own, digest, probe), size, slice(start, start + count)))
            start += count
        return Job(
            key=key_of(found),
            split=split,
            files=files,
            tokenizer=described(tokenizer),
            size=sum(size for _, size, _ in found),
            pieces=lambda: (Piece(key, size, examples[span]) for key, size, span in found),
            convert=self,
        )


def _runs(examples: Iterable[Example]) -> Iterator[tuple[int, int, str]]:
    """The number of examples in each piece, its size and its digest."""
    digest, count, size = hashlib.sha256(), 0, 0
    for example in examples:
        if size >= PIECE:
            yield count, size, digest.hexdigest()
            digest, count, size = hashlib.sha256(), 0, 0
        digest.update(text := ascii(example).encode())
        count, size = count + 1, size + len(text) + _OVERHEAD
    yield count, size, digest.hexdigest()
