"""Labels are known by name, in any letter case, and never by their order."""

import collections
import warnings
from collections.abc import Iterable, Sequence

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.example import Example

MOST_LABELS = 100_000


def find_labels(examples: Iterable[Example]) -> list[str]:
    """In alphabetical order, each in its commonest spelling."""
    counts = collections.Counter(label for example in examples for label in example.targets)
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        if (usual := spellings.setdefault(label.casefold(), label)) != label:
            warnings.warn(
                f'the label "{label}" is taken for "{usual}". To keep both, list head.labels.',
                stacklevel=1,
            )
    if not 2 <= len(spellings) <= MOST_LABELS:
        raise LmloomError(
            f"a head needs from 2 to {MOST_LABELS:,} labels, and data.train has {len(spellings):,}"
        )
    return [spellings[key] for key in sorted(spellings)]


class LabelIndex:
    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self._folded = {label.casefold(): index for index, label in enumerate(labels)}
        self._exact = {label: index for index, label in enumerate(labels)}

    def get(self, label: str) -> int | None:
        return self._exact.get(label, self._folded.get(label.casefold()))

    def of(self, example: Example) -> list[int]:
        ids = [self.get(label) for label in example.targets]
        if None in ids:
            label = example.targets[where := ids.index(None)]
            raise LmloomError(
                f'{example.place(where)}: the model has no label "{label}". '
                + suggest(label, self.labels)
            )
        return [index for index in ids if index is not None]
