"""Saving and restoring what a pass may change: modes, buffers, and attributes such as counters."""

import collections
import contextlib
import functools
import operator
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lmloom._interfaces.batch import Batch, Layout
from lmloom._interfaces.part import Part
from lmloom._runtime.devices import random_state, set_random_state

Modes = Mapping[nn.Module, bool]

SCALARS = {bool, int, float, str, bytes, type(None)}

_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers", "_modules"}
_LIBRARIES = (sys.stdlib_module_names | {"torch", "numpy", "lmloom"}) - {"__main__"}
_SMALL = 2**16  # entries of a parameter

_switching = threading.RLock()
_saved_modes: dict[nn.Module, list[Modes]] = {}


def modes_of(model: nn.Module) -> Modes:
    """Whether each module is in training mode. `model.modules()` takes several times as long."""
    modes, queue = {}, [model]
    for module in queue:
        if module not in modes:
            modes[module] = module.training
            queue += [child for child in module._modules.values() if child is not None]
    return modes


def set_modes(modes: Modes) -> None:
    """Switch modules to their modes through `train`, which a module may override."""
    for module, training in modes.items():  # Parents come before their children.
        if module.training != training:
            module.train(training)


@contextlib.contextmanager
def restoring_modes(model: nn.Module) -> Iterator[Modes]:
    modes = modes_of(model)
    try:
        yield modes
    finally:
        set_modes(modes)


@contextlib.contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """A block in evaluation mode. The last thread to leave restores what the first found."""
    with _switching:
        modes = modes_of(model)
        if any(modes.values()):
            model.eval()
        _saved_modes.setdefault(model, []).append(modes)
    try:
        yield
    finally:
        with _switching:
            modes = _saved_modes[model].pop()
            if not _saved_modes[model]:
                del _saved_modes[model]
            set_modes(modes)


class Snapshot:
    """All that some modules hold now, but for their parameters and their modes.

    It looks inside containers, arrays, generators of random numbers, and objects of a part's own
    classes. It cannot see global variables, closures or the attributes of a class.
    """

    def __init__(self, *roots: object) -> None:
        self._seen: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = []
        self._keep(roots)

    def restore(self) -> None:
        """Put back the same objects, with the contents that they had."""
        for undo in self._undo:
            undo()

    def _keep(self, value: Any) -> None:
        if type(value) in SCALARS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._keep_tensor(value)
        elif isinstance(value, nn.Module):
            self._keep_module(value)
        elif isinstance(value, tuple):
            for item in value:
                self._keep(item)
        elif isinstance(value, dict):
            self._on_restore(_refill, value, dict(value))
            self._keep(tuple(value.values()))
        elif isinstance(value, list | set | collections.deque):
            self._on_restore(_refill, value, list(value))
            self._keep(tuple(value))
        else:
            self._keep_object(value)

    def _keep_tensor(self, tensor: Tensor) -> None:
        if not isinstance(tensor, nn.Parameter):
            self._on_restore(_overwrite, tensor, tensor.detach().clone())

    def _keep_module(self, module: nn.Module) -> None:
        attributes = attributes_of(module)
        self._on_restore(_reset, module, attributes)
        self._keep(tuple(attributes.values()))
        if isinstance(module, torch.jit.ScriptModule):  # Its members are held outside Python.
            self._keep((*module.buffers(),))

    def _keep_object(self, value: Any) -> None:
        if isinstance(value, torch.Generator | np.random.RandomState):
            self._on_restore(value.set_state, value.get_state())
        elif isinstance(value, np.random.Generator):
            self._on_restore(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._on_restore(value.setstate, value.getstate())
        elif type(value) is np.ndarray and value.flags.writeable:
            self._on_restore(np.copyto, value, value.copy())
        elif _is_a_parts_object(value):
            self._keep(getattr(value, "__dict__", None))
            for name in _slots(value):
                self._on_restore(object.__setattr__, value, name, getattr(value, name))
                self._keep(getattr(value, name))

    def _on_restore(self, function: Callable[..., object], *arguments: object) -> None:
        self._undo.append(functools.partial(function, *arguments))


class BeforePass(Snapshot):
    """All that it takes to run a pass again: also the random numbers, and the parameters.

    Of a large parameter it keeps no values, but only which tensor stands in its place.
    """

    def __init__(self, device: torch.device, *roots: object) -> None:
        super().__init__(*roots)
        kind = torch.device("cpu") if device.type == "meta" else device
        self._on_restore(set_random_state, random_state(kind), kind)
        self._on_restore(random.setstate, random.getstate())
        self._on_restore(np.random.set_state, np.random.get_state())

    def _keep_tensor(self, tensor: Tensor) -> None:
        is_weight = isinstance(tensor, nn.Parameter)
        if not is_weight or (
            tensor.numel() <= _SMALL and not is_traceable_wrapper_subclass(tensor)
        ):
            self._on_restore(_overwrite, tensor, tensor.detach().clone())

    def _keep_module(self, module: nn.Module) -> None:
        super()._keep_module(module)
        self._keep(module._parameters)


class Arguments(Snapshot):
    """What a function may change in its arguments. It copies no tensor, and so restores none."""

    def __init__(self, *arguments: object) -> None:
        self._versions: dict[Tensor, int] = {}
        super().__init__(*arguments)

    @property
    def are_overwritten(self) -> bool:
        return any(tensor._version != version for tensor, version in self._versions.items())

    def _keep_tensor(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self._versions[tensor] = tensor._version

    def _keep_object(self, value: Any) -> None:
        if isinstance(value, Layout):
            self._keep(value.memo)
        elif isinstance(value, Batch) and value.carry:
            self._on_restore(setattr, value.carry, "after", value.carry.after)
        else:
            super()._keep_object(value)


@contextlib.contextmanager
def gradients_set_aside(weights: Iterable[Tensor]) -> Iterator[None]:
    """Keep the gradients safe during an extra pass, in which a part may call `backward`."""
    with contextlib.ExitStack() as stack:
        for weight in weights:
            if weight.is_leaf:
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
        yield


@contextlib.contextmanager
def with_noise_for_zeros(weights: Iterable[Tensor]) -> Iterator[None]:
    """Give noise to the weights that are all zeros, which would hide the faults before them."""
    generator = torch.Generator().manual_seed(0)
    zeros = [weight.data for weight in weights if not weight.any()]
    with contextlib.ExitStack() as stack:
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        for weight in zeros:
            stack.callback(weight.zero_)
            weight.copy_(0.1 * torch.randn(weight.shape, generator=generator))
        yield


def attributes_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}


def is_a_parts_code(code: type | types.FunctionType) -> bool:
    """Whether some code is no library's. A library's state, such as a cache, changes no result."""
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _is_a_parts_object(value: object) -> bool:
    if isinstance(value, Part | type | types.ModuleType):
        return False
    return is_a_parts_code(type(value)) or isinstance(value, types.SimpleNamespace)


def _slots(value: object) -> list[str]:
    members = (member for cls in type(value).__mro__ for member in vars(cls).items())
    names = (name for name, member in members if isinstance(member, types.MemberDescriptorType))
    return [name for name in names if hasattr(value, name)] if hasattr(value, "__slots__") else []


def _reset(module: nn.Module, attributes: dict[str, Any]) -> None:
    for name in attributes_of(module).keys() - attributes.keys():
        del vars(module)[name]
    vars(module).update(attributes)


def _refill(container: Any, items: dict[Any, Any] | list[Any]) -> None:
    """Restore a container's items, but only if they differ, as a thread may be reading it."""
    now, before = _contents(container), _contents(items)
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        tensor.data = values.clone()
    elif tensor.layout == torch.strided and 0 not in tensor.stride():  # It is not expanded.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)  # Autograd, which may have saved it, sees no change.
