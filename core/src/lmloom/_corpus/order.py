"""The order of training data. A batch depends on the seed and the step alone, so resuming is exact.

A stream is a ring: the EOS that ends its last document starts its first. So no window is short,
even in a corpus that is shorter than the context.
"""

import abc
import warnings

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from lmloom._corpus.examples import ExampleSet
from lmloom._corpus.tokens import Ids, Tokens
from lmloom._corpus.windows import Window, collate
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.state import Carry, State
from lmloom._spec.schema import Spec

# Scoring and generation start from BOS, which a stream of long documents hardly ever shows.
# So BOS replaces the first input of some windows, until one window in this many has one.
BOS_PERIOD = 16

# Examples are sorted by length within so many batches: little padding, and still a random order.
POOL = 32


class Order(abc.ABC):
    """Deals the `rows` of each step from `per_epoch` windows or examples of some `lengths`."""

    def __init__(self, spec: Spec, per_epoch: int, lengths: Ids | None = None) -> None:
        self.seed, self.per_epoch, self.lengths = spec.seed, per_epoch, lengths
        self.rows = spec.train.rows
        if spec.optimizer and spec.optimizer.full_batch:
            self.rows = per_epoch
        self._shuffled: tuple[int, Ids] | None = None

    @abc.abstractmethod
    def batch(self, step: int, state: State) -> Batch:
        """The batch of a step, given the state that the previous one has left."""

    def _draw(self, step: int) -> tuple[Ids, Ids]:
        """The epoch and the shuffled index of each row. A step may straddle epochs."""
        epochs, places = np.divmod(step * self.rows + np.arange(self.rows), self.per_epoch)
        indices = [self._permutation(e)[place] for e, place in zip(epochs, places, strict=True)]
        return epochs, np.array(indices, np.int64)

    def _permutation(self, epoch: int) -> Ids:
        if self._shuffled is None or self._shuffled[0] != epoch:
            indices = np.arange(self.per_epoch, dtype=np.min_scalar_type(self.per_epoch))
            (generator := np.random.default_rng([self.seed, epoch])).shuffle(indices)
            if self.lengths is not None:
                rest = indices[-epoch * self.per_epoch % self.rows :]  # from the first whole step
                steps = rest[: len(rest) - len(rest) % self.rows].reshape(-1, self.rows)
                for start in range(0, len(steps), POOL):
                    pool = steps[start : start + POOL].reshape(-1)
                    pool[:] = pool[np.argsort(self.lengths[pool], kind="stable")]
                generator.shuffle(steps)
            self._shuffled = epoch, indices
        return self._shuffled[1]


class Stream(Order):
    def __init__(self, tokens: Tokens, spec: Spec) -> None:
        self.tokens, self.bos = tokens, spec.tokenizer.bos
        self.context = spec.targets_in(spec.model.context)
        super().__init__(spec, -(-len(tokens) // self.context))

    def _from_ring(self, starts: Ids, restart: NDArray[np.bool_]) -> Batch:
        positions = (starts[:, None] + np.arange(-1, self.context)) % len(self.tokens)
        rows = self.tokens.ids()[positions].astype(np.int64)
        rows[:, 0] = np.where(restart, self.bos, rows[:, 0])
        return Batch.from_ids(torch.from_numpy(rows))

    def _restarts(self, turn: Ids | int) -> NDArray[np.bool_]:
        """Whether each turn starts from BOS. The share that documents leave is spread evenly."""
        share = max(1 / BOS_PERIOD - self.tokens.totals["documents"] / self.per_epoch, 0)
        return np.floor((turn + 1) * share) > np.floor(turn * share)


class Windows(Stream):
    """Windows of a stream in random order, with their edges somewhere else in each epoch."""

    def batch(self, step: int, state: State) -> Batch:
        epochs, indices = self._draw(step)
        shifts = (epochs * 0.618034 % 1 * self.context).astype(np.int64)  # evenly spread
        turns = step * self.rows + np.arange(self.rows)
        return self._from_ring(indices * self.context + shifts, self._restarts(turns))


class Lanes(Stream):
    """For truncated BPTT: each row reads on from where it stopped, evenly spaced round the ring."""

    def batch(self, step: int, state: State) -> Batch:
        starts = np.arange(self.rows) * len(self.tokens) // self.rows + step * self.context
        restart = self._restarts(step)
        return attrs.evolve(
            self._from_ring(starts, restart), carry=Carry(None if restart else state)
        )


class Documents(Order):
    """Whole documents in random order, each cut to the context."""

    def __init__(self, tokens: Tokens, spec: Spec) -> None:
        self.tokens, self.bos = tokens, spec.tokenizer.bos
        self.context = spec.targets_in(spec.model.context)
        lengths = np.diff(tokens.edges())
        super().__init__(spec, len(lengths), lengths)
        if cut := np.count_nonzero(lengths > self.context):
            warnings.warn(
                f"{cut:,} of {len(lengths):,} training examples are cut to the context of "
                f"{self.context} tokens. The longest has {lengths.max():,}; raise model.context "
                "to train on all of them whole.",
                stacklevel=1,
            )

    def batch(self, step: int, state: State) -> Batch:
        ids, edges = self.tokens.ids(), self.tokens.edges()
        documents = [(ids[edges[i] : edges[i + 1]], i) for i in self._draw(step)[1]]
        windows = [Window(d, 0, min(len(d), self.context), owner=i) for d, i in documents]
        return collate(windows, self.bos)


class Examples(Order):
    def __init__(self, examples: ExampleSet, spec: Spec) -> None:
        super().__init__(spec, len(examples.lengths), examples.lengths)
        self.examples = examples

    def batch(self, step: int, state: State) -> Batch:
        return self.examples.batch(self._draw(step)[1].tolist())


def training_order(data: Tokens | ExampleSet, spec: Spec) -> Order:
    if isinstance(data, ExampleSet):
        return Examples(data, spec)
    if spec.data and not spec.data.stream:
        return Documents(data, spec)
    return (Lanes if spec.encoder.recurrent else Windows)(data, spec)
