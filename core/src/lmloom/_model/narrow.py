"""Matrices that are held in fewer than 32 bits. Everything is still computed in float32.

A module's `weight` gives a float32 copy of the matrix. That is not enough for a part that writes to
it or finds it among its `parameters()`, so `narrowing.py` spares such a part's matrices.
"""

import collections
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lmloom._errors import LmloomError
from lmloom._model.kernels import Kernels, kernels_for
from lmloom._model.linear import Linear, blocks, narrow_linear, widened
from lmloom._model.output import OutputLayer

SHARES: dict[str, float] = {"auto": 1, "float32": 1, "bfloat16": 0.5, "int8": 0.25}
"""The widths, each with its share of the memory that float32 takes, at most."""

WIDTH: ContextVar[str] = ContextVar("width", default="float32")
"""The width of the model that a source is opening."""

_WORTH_IT = 2**15  # entries of a matrix
_AT_ONCE = 2**14  # Larger temporaries would leave gaps between the narrow matrices.


class Narrow(nn.Module):
    """Its parameter "weight" is narrow. With int8, each row is to be multiplied by its scale."""

    scales: Tensor | None

    @property
    def held(self) -> Tensor:
        return self._parameters["weight"]  # type: ignore[return-value]

    @property
    def weight(self) -> Tensor:
        return widened(self.held, self.scales)

    def times(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return narrow_linear(x, self.held, bias, self.scales)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.scales is not None:
            destination[f"{prefix}weight"] = self.weight

    def _load_from_state_dict(self, *arguments: Any) -> None:
        if self.scales is not None:
            raise LmloomError('to change a model\'s weights, load it with weights="float32"')
        super()._load_from_state_dict(*arguments)


class NarrowLinear(Narrow, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.times(input, self.bias)


class NarrowTable(Narrow, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        scales = None if self.scales is None else self.scales[input]
        return widened(F.embedding(input, self.held), scales)


class NarrowOutput(Narrow, OutputLayer):  # type: ignore[misc]
    pass


_NARROWED: dict[type, type[Narrow]] = {
    nn.Linear: NarrowLinear,
    Linear: NarrowLinear,
    nn.Embedding: NarrowTable,
    OutputLayer: NarrowOutput,
}


class Held(NamedTuple):
    values: Tensor
    scales: Tensor | None = None

    def give_to(self, module: nn.Module) -> None:
        module.get_parameter("weight").requires_grad_(False).data = self.values
        module.register_buffer("scales", self.scales, persistent=False)
        module.__class__ = _NARROWED[type(module)]


def candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that can be narrowed, by their matrix's name. It must be theirs alone."""
    owners = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    tied = any(child.tied for child in model.children() if isinstance(child, OutputLayer))
    for name, module in model.named_modules():
        known = type(module) in _NARROWED and not getattr(module, "max_norm", None)
        known = known and "forward" not in vars(module) and not hasattr(module, "scales")
        behind_a_property = tied and name.startswith("embedding.")  # It would widen at each token.
        matrix = module._parameters.get("weight") if known else None
        if matrix is None or behind_a_property or is_traceable_wrapper_subclass(matrix):
            continue
        if matrix.dtype == torch.float32 and owners[matrix] == 1:
            yield f"{name}.weight", module


@torch.no_grad()
def held_at(width: str, matrix: Tensor) -> Held | None:
    """A narrow copy, or None if it stays float32. With "auto" no value changes."""
    if width == "int8":
        values = matrix.new_empty(matrix.shape, dtype=torch.int8)
        scales = matrix.new_empty(len(matrix), dtype=torch.float32)
        for rows in blocks(matrix, _AT_ONCE):
            block = matrix[rows].float()
            scales[rows] = block.abs().amax(1) / 127
            values[rows] = (block / scales[rows, None]).nan_to_num(0).round()
        return Held(values, scales)
    may_choose = width == "auto" and matrix.numel() >= _WORTH_IT
    for dtype in (torch.bfloat16, torch.float16):
        if width == "bfloat16" or (may_choose and _fits(matrix, dtype)):
            return Held(matrix.new_empty(matrix.shape, dtype=dtype).copy_(matrix))
    return None


def _fits(matrix: Tensor, dtype: torch.dtype) -> bool:
    parts = (matrix[rows] for rows in blocks(matrix, _AT_ONCE))
    return matrix.dtype == dtype or all(x.to(dtype).to(x.dtype).equal(x) for x in parts)


def usable(width: str, device: torch.device) -> str:
    """The width to use. Without kernels, "auto" would be slower, or would round a GPU's inputs."""
    plain = width == "auto" and type(kernels_for(device)).linear is Kernels.linear
    return "float32" if plain else width
