"""A CUDA graph for the CPU: one step is recorded, and later ones run none of the model's Python.

Every tensor of the step stays where it is, so a view needs no repeating. A call for which there is
a kernel becomes a launch, and torch repeats any other into the same memory. So any part gains.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmloom_kernels import routines
from lmloom_kernels.compiler import Argument, recording, run
from lmloom_kernels.internals import RESHAPES, Calls, Watch, tensors_in

StandIn = Callable[..., Tensor | None]

_ONE_AT_A_TIME = threading.RLock()  # torch notes for the whole process that a mode is on.

# A stand-in's output, and a number that it spreads over a row, are made once and for all.
_ALLOCATIONS = (torch.ops.aten.new_empty.default, torch.ops.aten.new_full.default)

linear: StandIn = torch.overrides.wrap_torch_function(lambda x, *rest: (x,))(routines.linear)
"""The product that the core asks for. A recording sees it as one call."""


def _arithmetic(formula: routines.Formula) -> StandIn:
    count = len(inspect.signature(formula).parameters)

    def apply(*operands: Tensor | float, inplace: bool = False) -> Tensor | None:
        usual = len(operands) == count and not inplace
        return routines.elementwise(formula, *operands) if usual else None

    return apply


STAND_INS: dict[Callable[..., Any], StandIn] = {
    linear: routines.linear,
    F.linear: routines.linear,
    F.scaled_dot_product_attention: routines.scaled_dot_product_attention,
    F.layer_norm: routines.layer_norm,
    F.rms_norm: routines.rms_norm,
    F.gelu: routines.gelu,
    Tensor.clone: routines.clone,
    Tensor.copy_: routines.copy_,
    Tensor.roll: routines.roll,
    Tensor.scatter_: routines.scatter_,
}
"""torch's functions, each the oracle of the kernel that stands in for it."""

STAND_INS |= {
    getattr(home, name): _arithmetic(formula)
    for name, formula in routines.FORMULAS.items()
    for home in (torch, Tensor, F)
    if hasattr(home, name)
}


class Graph(Watch):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.actions: list[bytearray | Callable[[], object]] = []
        self._memory: list[object] = []  # all that the launches point to
        self._launching = False

    def record(self, step: Callable[[], None]) -> Callable[[], None] | None:
        token = recording.set(self._keep)
        try:
            with _ONE_AT_A_TIME, self, Calls(self, self._stand_in):
                step()
        finally:
            recording.reset(token)
        actions = [
            functools.partial(run, bytes(a)) if isinstance(a, bytearray) else a
            for a in self.actions
        ]
        return functools.partial(_replay, actions, self._memory) if self.repeatable else None

    def _stand_in(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        if func not in STAND_INS or not _takes(STAND_INS[func], len(args), *kwargs):
            return None
        if _does_more_than_compute():
            return None
        self._launching = True
        try:
            return STAND_INS[func](*args, **kwargs)
        finally:
            self._launching = False

    def _keep(self, record: bytes, arguments: Sequence[Argument]) -> None:
        self._memory += [tensor.untyped_storage() for tensor in tensors_in(arguments)]
        if self.actions and isinstance(self.actions[-1], bytearray):
            self.actions[-1] += record
        else:
            self.actions.append(bytearray(record))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._launching and func in _ALLOCATIONS:
            return func(*args, **kwargs or {})
        result = super().__torch_dispatch__(func, types, args, kwargs)
        is_view = func.is_view and all(_shares(x, args[0]) for x in tensors_in(result))
        if not (is_view or func in RESHAPES):
            options = {name: _pinned(value) for name, value in (kwargs or {}).items()}
            self.actions.append(_repeated(func, _pinned(args), options, _pinned(result)))
        return result


def _does_more_than_compute() -> bool:
    """Whether a part has asked torch for derivatives, for `vmap` or for another precision."""
    return (
        torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _pinned(value: Any) -> Any:
    """Tensors that keep this memory and shape, whatever `x.data = y` or `x.t_()` does later."""
    if isinstance(value, Tensor):
        return value.detach()
    return [*map(_pinned, value)] if isinstance(value, tuple | list) else value


def _shares(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


@functools.cache
def _takes(function: StandIn, count: int, *names: str) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _repeated(func: Any, args: Any, kwargs: Any, result: Any) -> Callable[[], None]:
    outputs = [*tensors_in(result)]

    def one() -> None:
        result.copy_(func(*args, **kwargs))

    def several() -> None:
        for old, new in zip(outputs, tensors_in(func(*args, **kwargs)), strict=True):
            old.copy_(new)

    return one if isinstance(result, Tensor) else several


def _replay(actions: list[Callable[[], object]], memory: object) -> None:
    for action in actions:
        action()
