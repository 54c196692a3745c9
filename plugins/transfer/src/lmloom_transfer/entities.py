"""From tags to entities, by the rules of the CoNLL scorer, and the likeliest well-formed tags."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_ENTITY_TAG = re.compile(r"[BIMESLU]-.+|O")
_IMPOSSIBLE = -1e9  # finite, so that a sparse model still has a best path


class Entity(NamedTuple):
    label: str
    start: int  # in words
    stop: int


def are_entity_tags(labels: Sequence[str]) -> bool:
    return all(map(_ENTITY_TAG.fullmatch, labels))


def _goes_on(before: str, tag: str) -> bool:
    return before[0] in "BIM" and tag[0] in "IMEL" and before[2:] == tag[2:]


def entities(tags: Sequence[str]) -> list[Entity]:
    """An I that follows nothing of its type begins one."""
    found: list[Entity] = []
    for index, (before, tag) in enumerate(zip(["O", *tags], tags, strict=False)):
        if _goes_on(before, tag):
            found[-1] = found[-1]._replace(stop=index + 1)
        elif tag != "O":
            found.append(Entity(tag[2:], index, index + 1))
    return found


class Viterbi:
    """Finds the likeliest tags among those in which an entity goes on only where it has begun."""

    def __init__(self, labels: Sequence[str]) -> None:
        def step(before: str, tag: str) -> float:
            return -np.inf if tag[0] in "IMEL" and not _goes_on(before, tag) else 0

        self.first = np.array([step("O", tag) for tag in labels])
        self.steps = np.array([[step(before, tag) for tag in labels] for before in labels])

    def __call__(self, log_probs: NDArray[np.floating]) -> list[int]:
        """`log_probs` is [words, labels]."""
        best, origins = self.first[None], []
        for row in np.maximum(log_probs, _IMPOSSIBLE, dtype=np.float64):
            origins.append(best.argmax(0))
            last = best.max(0) + row
            best = last[:, None] + self.steps
        path = [int(last.argmax())] if origins else []
        for origin in reversed(origins[1:]):
            path.append(int(origin[path[-1]]))
        return path[::-1]
