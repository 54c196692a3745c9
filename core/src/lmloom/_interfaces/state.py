"""One idea of state serves truncated BPTT, the KV cache and the reordering of hypotheses."""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

State = Any
"""Batch-first tensors in any nesting of tuples, lists and dicts. None is the empty context."""


def map_state(function: Callable[..., Tensor], first: State, *others: State) -> State:
    """Apply `function` to the corresponding tensors of states that have one structure."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, dict):
        return {key: map_state(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple | list):
        items = [map_state(function, *branches) for branches in zip(first, *others, strict=True)]
        return items if isinstance(first, list) else tuple(items)
    return first


@attrs.define
class Carry:
    """Takes a recurrent state into a batch and the next one out, unseen by the objective."""

    before: State = None
    after: State = None
