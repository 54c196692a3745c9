"""From a reader's documents to batches: datasets, loaders and corpora."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.data import Data, Example
from lmloom._interfaces.part import Part
from lmloom._interfaces.preset import Statistics
from lmloom._interfaces.source import Files
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._runtime.console import Console

if TYPE_CHECKING:
    from lmloom._interfaces.spec import Spec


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

    def shape(self, done: float, rows: int, context: int) -> tuple[int, int]:
        """The items of a batch and the length of its windows, once that share of the run is `done`.

        Override it if they change over the run. `rows` and `context` are those of the spec, and no
        window is longer than that.
        """
        return rows, context

    @property
    def varies(self) -> bool:
        """Whether it has a `shape` of its own."""
        return type(self).shape is not Loader.shape

    def shapes(self, rows: int, context: int, steps: int) -> NDArray[np.int64]:
        """The `shape` of each step, as [steps, 2]."""
        if not self.varies:
            return np.broadcast_to(np.array([rows, context], np.int64), (steps, 2))
        shapes = np.array([self.shape(step / steps, rows, context) for step in range(steps)])
        wrong = ((shapes < 1) | (shapes % 1 != 0)).any(1) | (shapes[:, 1] > context)
        if wrong.any():
            step = wrong.argmax()
            raise LmloomError(
                f"{type(self).__name__}.shape gives {shapes[step].tolist()} at done = "
                f"{step / steps:.3g}. It takes whole numbers: 1 or more items, and a length from "
                f"1 to {context}."
            )
        return shapes.astype(np.int64)


HELD_OUT = ("validation", "test")

Windows = Callable[[Iterable[Any]], Iterable[Batch]]
"""Makes batches that score each token of some texts once. A text is its ids, as a sliceable."""


class Tokenised(abc.ABC):
    """The data of one source, ready to be evaluated. Implement `totals` and `batches`."""

    tokens: int
    """The number of targets."""

    counts: Mapping[str, int]
    """Figures to report as they are, such as `examples` and `dropped_examples`."""

    examples: Sequence[Example] = ()
    """What an objective annotates and a task judges. Running text has none."""

    given: int = 0
    """How many tokens at the start of its first text are read and not scored."""

    @abc.abstractmethod
    def totals(self) -> Mapping[str, int]:
        """Count its `tokens`, `words` and `bytes`, and any `unknown_tokens`."""

    @abc.abstractmethod
    def batches(self, windows: Windows, size: int) -> Iterable[Batch]:
        """Give each target once: running text through `windows`, or about `size` tokens a batch.

        The extras "owner" and "start" give each row's example, and its first target's place there.
        """

    def annotate(self, notes: Iterable[Tensor]) -> None:  # noqa: B027
        """Keep the objective's notes on each of the `examples`, for the batches to bring along."""

    def blocks(self, count: int) -> Iterable[Tokenised]:
        """Divide it into so many shares, alike under any tokenizer. By default there are none."""
        return ()


@attrs.frozen(kw_only=True)
class TrainingSet:
    """What a run trains and validates on."""

    items: int
    """The number of items in an epoch, as a `Dataset` counts them."""

    tokens: int
    """The number of targets in an epoch."""

    batches: Callable[[int, int], Callable[[int], Batch]]
    """Given the items of a step and the number of steps, what `Loader.build` returns."""

    validation: Mapping[str, Tokenised] = attrs.Factory(dict)
    """The validation data, as `Split.tokenised` gives it."""

    stream: bool = False
    """Whether all batches have one shape, with no padding."""

    frequencies: NDArray[Any] | None = None
    """How often each class is a target, if the targets are classes."""

    examples: Tokenised | None = None
    """The training examples, for the objective to annotate."""

    notes: Callable[[int], Iterable[str]] = lambda items: ()
    """What to tell the user at the start of a run of so many items in all."""


class Split(abc.ABC):
    """One split of a corpus, or some other files that it reads."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """What `Corpus.fingerprints` has for it."""

    @abc.abstractmethod
    def passages(self, tokenizer: Tokenizer) -> Iterator[str]:
        """Yield its documents. A long one comes in chunks."""

    @abc.abstractmethod
    def examples(self) -> Iterable[Example]:
        """Give its examples. Running text has none."""

    @abc.abstractmethod
    def tokenised(self, spec: Spec) -> Mapping[str, Tokenised]:
        """Tokenise it for evaluation, source by source. Unmixed data has the one source ""."""


class Corpus(abc.ABC):
    """The data of a spec, opened for one command.

    `training` is False if only the `statistics` or a held-out split will be asked for.
    """

    def __init__(self, data: Data, console: Console, *, training: bool = True) -> None:
        self.data, self.console, self.training = data, console, training

    def with_data(self, data: Data) -> Corpus:
        """Open the data again, as a preset has changed it. Override this to keep what was read."""
        own = data.corpus(self.console, training=self.training)
        return own or type(self)(data, self.console, training=self.training)

    def named_splits(self) -> Mapping[str, Sequence[str]]:
        """Find the training files whose names say that they are for "validation" or for "test"."""
        return {}

    @abc.abstractmethod
    def statistics(self) -> Statistics:
        """Measure the training data, for a preset."""

    @abc.abstractmethod
    def fingerprints(self) -> Mapping[str, str]:
        """Identify each split that there is by its content, wherever its files lie.

        A split that is cut from some data has that data's fingerprint, and then "[" and the cut.
        """

    @abc.abstractmethod
    def sample(self) -> Iterable[str]:
        """Give the training text that a tokenizer is fitted on."""

    def examples(self) -> Sequence[Example]:
        """Give the examples that a head is fitted on. Running text has none."""
        return ()

    @abc.abstractmethod
    def training_set(self, spec: Spec) -> TrainingSet:
        """Tokenise the training and validation data, with the spec's fitted tokenizer and head."""

    @abc.abstractmethod
    def split(self, name: str) -> Split | None:
        """Give the "validation" or the "test" split, if there is one."""

    @abc.abstractmethod
    def split_of(self, files: Files) -> Split:
        """Read all of some other files in the way that it reads its own."""

    def split_ids(self, name: str, spec: Spec) -> Mapping[str, Ids]:
        """Give the ids of each source of a split of running text, with an EOS after each document.

        Those of "train" are what is trained on, with nothing that is held out.
        """
        raise LmloomError(f"{type(self).__name__} has no `split_ids`, which would give its text")

    def report(self, spec: Spec) -> Mapping[str, Any]:
        """Give what `check` says of the data, and raise whatever training would.

        Its `notes` are the lines that the command prints.
        """
        return {}

    def keeps_copies(self) -> bool:
        """Say whether its training data may have copies of what it holds out."""
        return False

    def trained_on(self, fingerprints: Mapping[str, str], split: Split) -> float:
        """Find the share of a split that an earlier run on this data was trained on.

        That run's splits had the `fingerprints`, and its files may have changed or gone since.
        """
        return 0


class Ids(Protocol):
    """An array of ids, or something that reads a slice of them from disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> NDArray[Any]: ...
