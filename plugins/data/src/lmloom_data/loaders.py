"""The usual orders of training data."""

from collections.abc import Callable, Iterable

import attrs
import numpy as np
from numpy.typing import NDArray

import lmloom
from lmloom_data.mixture import MixedData

# Examples are sorted by length within so many batches: little padding, and still a random order.
POOL = 32

Indices = NDArray[np.integer]


@attrs.frozen
class Windows(lmloom.Loader):
    """Windows of a stream in random order, with their edges somewhere else in each epoch."""

    def build(
        self, dataset: lmloom.Dataset, rows: int, steps: int, seed: int
    ) -> Callable[[int], lmloom.Batch]:
        sampler = _Sampler(len(dataset), rows, seed)

        def batch(step: int) -> lmloom.Batch:
            epochs, items = sampler.draw(step)
            shifts = (epochs * 0.618034 % 1 * dataset.context).astype(np.int64)  # evenly spread
            return dataset.windows(items * dataset.context + shifts, step * rows + np.arange(rows))

        return batch

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.data and (spec.data.pack or not spec.data.stream):
            and_no_pack = " and no pack" if spec.data.pack else ""
            yield f"it needs running text, with data.stream = true{and_no_pack}"


@attrs.frozen
class TruncatedBPTT(Windows):
    """Each row reads on from where it stopped, and a recurrent encoder's state goes with it."""

    def build(
        self, dataset: lmloom.Dataset, rows: int, steps: int, seed: int
    ) -> Callable[[int], lmloom.Batch]:
        starts = np.arange(rows) * dataset.tokens // rows
        return lambda step: dataset.windows(starts + step * dataset.context, step, carry=True)

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from super().conflicts(spec)
        if not spec.encoder.recurrent:
            yield "it needs a recurrent encoder"
        if isinstance(spec.data, MixedData):
            yield "the rows of a mixture change their source, and so carry no state on"

    def law_spec(self) -> dict[str, object]:
        return {"encoder": {"recurrent": True}}


@attrs.frozen
class LengthGrouped(lmloom.Loader):
    """Whole examples or documents in random order, in batches of like lengths."""

    def build(
        self, dataset: lmloom.Dataset, rows: int, steps: int, seed: int
    ) -> Callable[[int], lmloom.Batch]:
        sampler = _Sampler(len(dataset), rows, seed, dataset.lengths)
        return lambda step: dataset.batch(sampler.draw(step)[1].tolist())


@attrs.frozen
class Shuffled(lmloom.Loader):
    """Whole examples, documents or packed rows in random order."""

    def build(
        self, dataset: lmloom.Dataset, rows: int, steps: int, seed: int
    ) -> Callable[[int], lmloom.Batch]:
        sampler = _Sampler(len(dataset), rows, seed)
        return lambda step: dataset.batch(sampler.draw(step)[1].tolist())


def default_loader(spec: lmloom.Spec) -> lmloom.Loader:
    assert spec.data
    if spec.data.pack:
        return Shuffled()
    if not spec.data.stream:
        return LengthGrouped()
    carries = spec.encoder.recurrent and not isinstance(spec.data, MixedData)
    return TruncatedBPTT() if carries else Windows()


@attrs.define
class _Sampler:
    """Shuffles `count` items anew for each epoch, and with their `lengths` groups them too."""

    count: int
    rows: int
    seed: int
    lengths: Indices | None = None
    _latest: tuple[int, Indices] | None = None

    def draw(self, step: int) -> tuple[Indices, Indices]:
        """The epoch and the item of each row. A step may straddle epochs."""
        epochs, places = np.divmod(step * self.rows + np.arange(self.rows), self.count)
        items = [self._shuffled(e)[place] for e, place in zip(epochs, places, strict=True)]
        return epochs, np.array(items, np.int64)

    def _shuffled(self, epoch: int) -> Indices:
        if self._latest is None or self._latest[0] != epoch:
            items = np.arange(self.count, dtype=np.min_scalar_type(self.count))
            generator = np.random.default_rng([self.seed, epoch])
            generator.shuffle(items)
            if self.lengths is not None:
                rest = items[-epoch * self.count % self.rows :]  # from the first whole step
                steps = rest[: len(rest) - len(rest) % self.rows].reshape(-1, self.rows)
                for start in range(0, len(steps), POOL):
                    pool = steps[start : start + POOL].reshape(-1)
                    pool[:] = pool[np.argsort(self.lengths[pool], kind="stable")]
                generator.shuffle(steps)
            self._latest = epoch, items
        return self._latest[1]
