"""Which rows make up the batch of each step."""

import abc
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.part import Part


class Dataset(abc.ABC):
    """The tokenised training data, as numbered items. An epoch is as many as it has.

    An item is an example with all of its answers, a document, or a window of a stream.
    """

    stream: bool = False
    """Whether its documents run on into each other, so that `windows` may start anywhere."""

    lengths: NDArray[np.integer]
    """The number of tokens in each item."""

    tokens: int
    """The number of targets in all."""

    context: int
    """The most targets in one row."""

    def __len__(self) -> int:
        return len(self.lengths)

    @abc.abstractmethod
    def batch(self, items: Iterable[int]) -> Batch:
        """The batch of those items, padded to one length."""

    def windows(self, starts: ArrayLike, numbers: ArrayLike, *, carry: bool = False) -> Batch:
        """Rows of a stream from any tokens on. After its end the stream starts again.

        `numbers` counts the windows over the run, and a few numbers get a BOS. With `carry`
        it is one number, and each row takes up the recurrent state of the step before.
        """
        raise LmloomError("this loader needs running text, with data.stream = true")


class Loader(Part):
    """Chooses the order of the training data. Implement `build`."""

    kind = "loader"

    @abc.abstractmethod
    def build(self, dataset: Dataset, rows: int, steps: int, seed: int) -> Callable[[int], Batch]:
        """A function from a step, 0 to `steps` - 1, to its batch of `rows` items.

        It may depend on these values alone. Then a run resumes exactly, with no state to restore,
        and every process makes the same batch.
        """
