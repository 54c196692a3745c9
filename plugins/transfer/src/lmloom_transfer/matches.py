"""Precision, recall and F1 of what was found against what is true."""

import collections
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any

import lmloom

Claims = Set[tuple[str, Hashable]]
"""Labels, each with whatever it is said of."""


def rates(right: int, found: int, true: int) -> dict[str, Any]:
    return {
        "f1": 2 * right / max(found + true, 1),
        "precision": right / max(found, 1),
        "recall": right / max(true, 1),
        "support": true,
    }


def by_label(found: Claims, true: Claims) -> dict[str, dict[str, Any]]:
    """The rates of each label that was found or is true."""
    counts = [collections.Counter(label for label, _ in c) for c in (found & true, found, true)]
    return {label: rates(*(c[label] for c in counts)) for label in sorted(counts[1] | counts[2])}


def true_labels(spec: lmloom.Spec, examples: Iterable[lmloom.Example]) -> list[Sequence[str]]:
    """Each example's targets, as the model spells them."""
    head = spec.head
    return [
        [head.labels[head.index(label) or 0] for label in example.targets] for example in examples
    ]
