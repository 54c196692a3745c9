"""A CUDA graph for the CPU: one step is recorded, and later ones run none of the model's Python.

Every tensor of the step stays where it is, so a view needs no repeating. A call for which there is
a kernel becomes a launch, and torch repeats any other into the same memory. So any part gains.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom
from lmloom_kernels import attention, experts, routines
from lmloom_kernels.compiler import Argument, recording, run
from lmloom_kernels.internals import RESHAPES, Calls, Watch, tensors_in

StandIn = Callable[..., Tensor | None]
Action = bytearray | Callable[[], object]  # native launches, or a call of torch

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
    F.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    F.layer_norm: routines.layer_norm,
    F.rms_norm: routines.rms_norm,
    F.gelu: routines.gelu,
    torch.cat: routines.cat,
    Tensor.matmul: routines.matmul,
    Tensor.sum: routines.sum_,
    Tensor.clone: routines.clone,
    Tensor.copy_: routines.copy_,
    Tensor.float: routines.float_,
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


current: ContextVar["Graph | None"] = ContextVar("current", default=None)
"""The graph that is being recorded."""


class Graph(Watch):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.actions: list[Action] = []
        self._memory: list[object] = []  # all that the launches point to
        self._launching = False
        self._routes: experts.Routes | None = None  # while one expert is recorded for all

    def record(self, step: Callable[[], None]) -> Callable[[], None] | None:
        tokens = recording.set(self._keep), current.set(self)
        try:
            with _ONE_AT_A_TIME, self, Calls(self, self._stand_in):
                step()
        finally:
            recording.reset(tokens[0])
            current.reset(tokens[1])
        actions = [
            functools.partial(run, bytes(a)) if isinstance(a, bytearray) else a
            for a in self.actions
        ]
        return functools.partial(_replay, actions, self._memory) if self.repeatable else None

    def dispatch(
        self, modules: Sequence[nn.Module], x: Tensor, chosen: Tensor, gates: Tensor
    ) -> Tensor | None:
        """Record `lmloom.dispatch` with routed products, or else as a call to be made afresh."""
        if _does_more_than_compute():
            return None
        with self._aside() as routed:
            mixed = self._routed(modules, x, chosen, gates)
            is_routed = self.repeatable
        if mixed is not None and is_routed:
            self._extend(routed)
            return mixed
        afresh = functools.partial(_dispatched, nn.ModuleList(modules))
        with self._aside():
            mixed = lmloom.dispatch(modules, x, chosen, gates)
        self.actions.append(_repeated(afresh, _pinned([x, chosen, gates]), {}, _pinned(mixed)))
        return mixed

    def _routed(
        self, modules: Sequence[nn.Module], x: Tensor, chosen: Tensor, gates: Tensor
    ) -> Tensor | None:
        with self._aside(), torch._C.DisableTorchFunction():
            weights, visits = experts.twins(modules), chosen.numel()
            if weights is None or not visits or experts.are_busy(weights, visits):
                return None
            table, first = experts.table(weights, len(modules)), int(chosen[0, 0])
            self._memory += [weight.untyped_storage() for weight in tensors_in(weights)]
        addresses = table.index_select(0, chosen.flatten())
        rows = x[:, None].expand(*chosen.shape, -1).clone()
        with self._aside():  # lmloom checks the first product of each shape, which no replay needs.
            modules[first](rows.flatten(0, 1).clone())
        with torch._C.DisableTorchFunction():
            self._routes = experts.Routes([twins[first] for twins in weights], addresses)
        try:
            outputs = modules[first](rows.flatten(0, 1))
        finally:
            self._routes = None
        with self._launches():
            return experts.mix(outputs.unflatten(0, chosen.shape), gates)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[list[Action]]:
        """A block whose actions are not those of the step, and need not be repeatable."""
        actions, repeatable = self.actions, self.repeatable
        self.actions, self.repeatable = [], True
        try:
            yield self.actions
        finally:
            self.actions, self.repeatable = actions, repeatable

    @contextlib.contextmanager
    def _launches(self) -> Iterator[None]:
        self._launching = True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._launching = False

    def _stand_in(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        if func not in STAND_INS or not _takes(STAND_INS[func], len(args), *kwargs):
            return None
        if _does_more_than_compute():
            return None
        with self._launches():
            if self._routes and func in (linear, F.linear):
                return self._routes.linear(*args, **kwargs)
            return STAND_INS[func](*args, **kwargs)

    def _keep(self, record: bytes, arguments: Sequence[Argument]) -> None:
        self._memory += [tensor.untyped_storage() for tensor in tensors_in(arguments)]
        self._note_reading(arguments)
        self._extend([bytearray(record)])

    def _extend(self, actions: list[Action]) -> None:
        """Add actions. Launches that follow each other become one native call."""
        for action in actions:
            last = self.actions[-1] if self.actions else None
            if isinstance(last, bytearray) and isinstance(action, bytearray):
                last += action
            else:
                self.actions.append(action)

    def _note_reading(self, arguments: Sequence[object]) -> None:
        if self._routes and self._routes.are_bypassed_by(tensors_in(arguments)):
            self.repeatable = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._launching and func in _ALLOCATIONS:
            return func(*args, **kwargs or {})
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._note_reading([args, *(kwargs or {}).values()])
        may_be_view = func.is_view or func is torch.ops.aten._unsafe_view.default
        is_view = may_be_view and all(_shares(x, args[0]) for x in tensors_in(result))
        if not (is_view or func in RESHAPES or func is torch.ops.aten.promote_types.default):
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


def _dispatched(modules: nn.ModuleList, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    """A replay finds the model in its owner's mode. Switching is slow, and seldom needed."""
    with lmloom.inference(modules) if modules[0].training else torch.no_grad():
        return lmloom.dispatch(modules, x, chosen, gates)


def _replay(actions: list[Callable[[], object]], memory: object) -> None:
    for action in actions:
        action()
