"""The labels that examples have."""

import collections
import warnings
from collections.abc import Iterable

from lmloom._errors import LmloomError
from lmloom._interfaces.example import Example
from lmloom._spec.schema import HeadOptions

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
    for label in (label for label in counts if f"{label}.0" in counts):
        warnings.warn(f'"{label}" and "{label}.0" are two labels. See data.rename.', stacklevel=1)
    if not 2 <= len(spellings) <= MOST_LABELS:
        raise LmloomError(
            f"a head needs from 2 to {MOST_LABELS:,} labels, and data.train has "
            f"{len(spellings):,}. Check which of its columns is read as the label."
        )
    return [spellings[key] for key in sorted(spellings)]


def label_ids(head: HeadOptions, example: Example) -> list[int]:
    ids = []
    for number, label in enumerate(example.targets):
        if (index := head.index(label)) is None:
            known = ", ".join(head.labels[:20]) + (" and more" if head.labels[20:] else "")
            advice = ". See data.rename and data.skip_labels." if head.outputs == "labels" else ""
            raise LmloomError(
                f'{example.place(number)}: the model has no label "{label}", only {known}{advice}'
            )
        ids.append(index)
    return ids
