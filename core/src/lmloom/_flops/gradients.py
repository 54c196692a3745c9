"""Gradients of slices cost an addition only where the slices have to overlap.

Autograd spreads it over zeros of the whole tensor's size, and adds that to the gradient so far. A
loop over `x[:, t]` would so cost far more than one over `x.unbind(1)`, for the same arithmetic.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmloom._flops.masks import dense

_ZEROS = ("zeros", "new_zeros", "zeros_like")
_SPREADING = (
    "select_backward", "slice_backward", "diagonal_backward", "embedding_dense_backward",
    "index_put", "index_put_impl", "index_add", "scatter", "scatter_add", "masked_scatter",
    "constant_pad_nd", "cat", "stack", "clone", "copy", "to_copy", "add",
)  # fmt: skip


class Gradients:
    """Knows at most how many entries of each tensor in a backward pass are not zero."""

    def __init__(self) -> None:
        self._filled = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()

    def follow(self, name: str, args: Sequence[Any], result: Any) -> float:
        """Note what an operator made. Returns the share of its arithmetic that was needed."""
        if not (outputs := [*dense([result])]):
            return 1
        memory, size = outputs[0].untyped_storage(), outputs[0].numel()
        if name in _ZEROS:
            self._filled[memory] = 0
        elif name in _SPREADING:
            terms = [x for x in dense(args) if x.is_floating_point()]
            if name != "add" or [x.numel() for x in terms] == [size, size]:
                filled = [*map(self._entries, terms)]
                self._filled[memory] = sum(filled)
                return max(sum(filled) - size, 0) / max(size, 1) if name == "add" else 1
            self._filled.pop(memory, None)
        else:
            self._filled.pop(memory, None)
        return 1

    def _entries(self, tensor: Tensor) -> int:
        return min(self._filled.get(tensor.untyped_storage(), tensor.numel()), tensor.numel())
