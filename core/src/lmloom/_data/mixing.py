"""The batches of a mixture. Each source has its own order, and a step takes rows from each."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction

import attrs
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.loader import Dataset, Loader


@attrs.frozen
class Mixed:
    """`shares` are of the targets. So a source whose rows are short gives more of them."""

    datasets: Mapping[str, Dataset]
    shares: Mapping[str, float]

    def __len__(self) -> int:
        """An epoch has as many targets as the sources together."""
        return max(round(self.tokens * sum(self._rates.values())), 1)

    @property
    def stream(self) -> bool:
        return all(dataset.stream for dataset in self.datasets.values())

    @property
    def tokens(self) -> int:
        return sum(each.tokens for name, each in self.datasets.items() if self.shares[name])

    @functools.cached_property
    def _rates(self) -> dict[str, Fraction]:
        """Each source's rows for one target of the mixture."""
        return {
            name: Fraction(self.shares[name] / _targets_a_row(dataset))
            for name, dataset in self.datasets.items()
        }

    def drawn(self, rows: int) -> dict[str, int]:
        """How many of the first so many rows each source gives. No count ever falls."""
        counts, rest = {}, sum(self._rates.values())
        for name, rate in self._rates.items():
            counts[name] = int(rows * rate / rest + Fraction(1, 2)) if rate else 0
            rows, rest = rows - counts[name], rest - rate
        return counts

    def plan(self, rows: int) -> dict[str, dict[str, float]]:
        """For a run of so many rows in all."""
        return {
            name: {
                "share": self.shares[name],
                "tokens": self.datasets[name].tokens,
                "epochs": count / len(self.datasets[name]),
            }
            for name, count in self.drawn(rows).items()
        }

    def batches(self, loader: Loader, rows: int, steps: int, seed: int) -> Callable[[int], Batch]:
        """The `loader` makes whole batches of each source, which are used up row by row."""
        orders = {}
        for number, (name, count) in enumerate(self.drawn(rows * steps).items()):
            own_seed = int(np.random.default_rng([seed, number]).integers(2**63))
            order = loader.build(self.datasets[name], rows, -(-count // rows) or 1, own_seed)
            orders[name] = functools.lru_cache(2)(order)

        def taken(step: int) -> Iterator[Batch]:
            before, after = self.drawn(step * rows), self.drawn((step + 1) * rows)
            for name, order in orders.items():
                start, stop = before[name], after[name]
                for own in range(start // rows, -(-stop // rows)) if start < stop else ():
                    yield order(own).rows(slice(max(start - own * rows, 0), stop - own * rows))

        return lambda step: _joined(list(taken(step)))


def _targets_a_row(dataset: Dataset) -> float:
    return (
        dataset.context if dataset.stream else np.minimum(dataset.lengths, dataset.context).mean()
    )


def _joined(batches: list[Batch]) -> Batch:
    if any(batch.carry for batch in batches):
        raise LmloomError('the rows of a mixture carry no state on. Set loader = "windows".')
    time = max(batch.ids.shape[1] for batch in batches)

    def stacked(tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([F.pad(t, (0, time - t.shape[1])) if t.ndim > 1 else t for t in tensors])

    first, real = batches[0], stacked(batch.real_mask for batch in batches)
    scored = stacked(batch.scored_mask for batch in batches)
    documents = [batch.documents for batch in batches if batch.documents is not None]
    return Batch(
        ids=stacked(batch.ids for batch in batches),
        targets=stacked(batch.targets for batch in batches),
        real=None if real.all() else real,
        scored=None if scored.all() else scored,
        documents=stacked(documents) if documents else None,
        extras={key: stacked(batch.extras[key] for batch in batches) for key in first.extras},
    )
