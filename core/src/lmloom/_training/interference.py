"""Notices a callback that changes weights or gradients, as its run is then another experiment."""

from typing import Any

from torch import Tensor, nn

_SAMPLE = 32  # values of each tensor


def state_of(model: nn.Module, *, with_values: bool) -> list[Any]:
    """It changes whenever a weight or a gradient does.

    Only a write through `.data` leaves a tensor's version as it was. To see that takes values,
    for which a GPU makes the host wait.
    """
    tensors = [t for p in model.parameters() for t in (p, p.grad) if t is not None]
    state: list[Any] = [(id(tensor), tensor._version) for tensor in tensors]
    if with_values:
        state += [
            _sample(t) for t in tensors if type(t) in (Tensor, nn.Parameter) and not t.is_sparse
        ]
    return state


def _sample(tensor: Tensor) -> str:
    """As text, in which a NaN equals itself."""
    values = tensor.detach().flatten()
    return repr(values[:: len(values) // _SAMPLE + 1].tolist())
