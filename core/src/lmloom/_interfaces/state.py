"""One idea of state serves truncated BPTT, the KV cache and the reordering of hypotheses."""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

State = Any
"""Batch-first tensors in any nesting of tuples, named tuples, lists and dicts, or None at first."""


def map_state(function: Callable[..., Tensor], first: State, *others: State) -> State:
    """Apply `function` to the corresponding tensors of states that have one structure."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, dict):
        return {key: map_state(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple | list):
        items = [map_state(function, *branches) for branches in zip(first, *others, strict=True)]
        return items if isinstance(first, list) else _as_tuple(items, first)
    return first


def with_classes_of(model: State, plain: State) -> State:
    """A stored state with its named tuples back. `model` is a state that has the names."""
    if isinstance(plain, dict) and isinstance(model, dict):
        return {key: with_classes_of(model.get(key), value) for key, value in plain.items()}
    if isinstance(plain, tuple | list) and isinstance(model, tuple | list) and model:
        items = [with_classes_of(model[min(i, len(model) - 1)], x) for i, x in enumerate(plain)]
        return items if isinstance(plain, list) else _as_tuple(items, model)
    return plain


def _as_tuple(items: list[Any], like: Any) -> Any:
    return like._make(items) if hasattr(like, "_make") else tuple(items)


@attrs.define
class Carry:
    """Takes a recurrent state into a batch and the next one out, unseen by the objective.

    With `follows`, the rows go on from those of the step before, whose state the trainer fills in.
    """

    before: State = None
    after: State = None
    follows: bool = False


def tensors_in(*trees: Any) -> list[Tensor]:
    """The tensors of some states or arguments, in the order in which `map_state` visits them."""
    found: list[Tensor] = []
    map_state(found.append, trees)  # type: ignore[arg-type]
    return found
