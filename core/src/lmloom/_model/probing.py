"""Extra passes that compare a fast path with the plain one, and leave the model as it was."""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import logging
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmloom._config.spec import Spec
from lmloom._interfaces.state import tensors_in
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._model.snapshot import LIBRARIES, PLAIN, BeforePass
from lmloom._runtime.devices import random_state

EXACT, ROUNDED = 2e-4, 5e-2
"""How far two results may differ, as a share of the largest entry: in float32, and in 16 bits."""

_OPAQUE = (types.ModuleType, types.FrameType, logging.Logger, Spec, Tokenizer)
_TORCHS_OWN = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
_MOST_OBJECTS, _SAMPLE = 100_000, 1024


def tolerance(model: nn.Module) -> float:
    """A CPU computes in float32 with narrow matrices, and a GPU rounds the other factor too."""
    on_cpu = next(model.parameters()).is_cpu
    owners = [m for m in model.modules() if not (on_cpu and hasattr(type(m), "held"))]
    weights = (weight for module in owners for weight in module.parameters(recurse=False))
    sizes = {weight.itemsize for weight in weights if weight.is_floating_point()}
    is_half = 2 in sizes and (max(sizes) == 2 or not on_cpu)
    is_tf32 = not on_cpu and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return ROUNDED if is_half or is_tf32 else EXACT


def agree(found: Sequence[Tensor], wanted: Sequence[Tensor], within: float) -> bool:
    """Whether each tensor is as wanted, but for rounding. It waits for the device once."""
    verdicts = []
    for own, right in zip(found, wanted, strict=True):
        if (own.shape, own.dtype) != (right.shape, right.dtype):
            return False
        same = own == right
        if right.numel() and (right.is_floating_point() or right.is_complex()):
            allowed = within * right.abs().nan_to_num(0, 0).amax()
            same |= ((own - right).abs() <= allowed) | (own.isnan() & right.isnan())
        verdicts.append(same.all().to(found[0].device))
    return bool(torch.stack(verdicts).all())


def contents(model: nn.Module) -> list[object]:
    """All that a pass may change, to compare with the same after it.

    That is whatever can be reached from the model, from its classes, and from the closures and
    globals that their methods name, and the state of the random numbers. Tensors give checksums.
    """
    found: list[object] = [repr(_random_states(model))]
    sums = collections.defaultdict[torch.device, list[Tensor]](list)
    for value in _reachable(model):
        if not isinstance(value, Tensor):
            found.append(value if type(value) in PLAIN else type(value))
        else:
            found += id(value), value.shape
            if is_dense(value):
                found.append(value.data_ptr())
                sums[value.device].append(_checksum(value))
    return found + [repr(torch.stack(each).tolist()) for each in sums.values()]


def _reachable(model: nn.Module) -> Iterator[object]:
    queue, seen = collections.deque[object]([model]), dict[int, object]()
    while queue and len(seen) < _MOST_OBJECTS:
        if type(value := queue.popleft()) in PLAIN:
            yield value
        elif id(value) not in seen and not isinstance(value, _OPAQUE):
            seen[id(value)] = value
            yield value
            queue += () if isinstance(value, Tensor) else _inside(value)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, with at least one value in its own memory."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.numel() > 0 and torch._C._has_storage(tensor) and not tensor.is_meta


def _checksum(tensor: Tensor) -> Tensor:
    """Of all the values of a buffer, but of a sample of a weight's, which would take a step."""
    values = tensor.detach()
    if isinstance(tensor, nn.Parameter) and values.is_contiguous():
        values = values.view(-1)[:: values.numel() // _SAMPLE | 1]
    values = (values.abs() if values.is_complex() else values).float().flatten()
    return values.nan_to_num(0, 0, 0) @ torch.linspace(1, 2, len(values), device=values.device)


def _inside(value: Any) -> Iterable[object]:
    if isinstance(value, nn.Module):
        return type(value), *(v for name, v in vars(value).items() if name not in _TORCHS_OWN)
    if isinstance(value, dict):
        return *value, *value.values()
    if isinstance(value, type | types.FunctionType):
        bases = getattr(value, "__bases__", ()) if _is_a_parts(value) else ()
        return *bases, *(variable.value for variable in _variables(value))
    if isinstance(value, np.ndarray | np.generic):
        return [hash(value.tobytes())]
    if isinstance(value, torch.Generator):
        return [value.get_state().numpy().tobytes()]
    if isinstance(value, random.Random | np.random.BitGenerator | np.random.RandomState):
        return [repr(value.__getstate__())]
    return [repr(value)] if isinstance(value, itertools.count) else gc.get_referents(value)


class _Variable(NamedTuple):
    """An attribute of a class, or a global or enclosed variable of a function."""

    value: object
    assign: Callable[[object], None]


def _variables(code: object) -> Iterator[_Variable]:
    if isinstance(code, type) and _is_a_parts(code):
        for name, value in vars(code).items():
            if name == "__call__" or not name.startswith(("__", "_abc")):
                yield _Variable(value, functools.partial(setattr, code, name))
    elif isinstance(code, types.FunctionType) and _is_a_parts(code):
        scope = code.__globals__
        for name in filter(scope.__contains__, _globals_in(code.__code__)):
            yield _Variable(scope[name], functools.partial(scope.__setitem__, name))
        for cell in code.__closure__ or ():
            for value in gc.get_referents(cell):  # It may be empty.
                yield _Variable(value, functools.partial(setattr, cell, "cell_contents"))
        for name in ("__defaults__", "__dict__"):
            yield _Variable(getattr(code, name), functools.partial(setattr, code, name))


def _is_a_parts(code: type | types.FunctionType) -> bool:
    """A library's own variables, such as its caches, change no result."""
    return str(code.__module__).partition(".")[0] not in LIBRARIES


@functools.cache
def _globals_in(code: types.CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*dict.fromkeys(itertools.chain(names, *map(_globals_in, inner)))]


def _random_states(model: nn.Module) -> tuple[object, ...]:
    torchs = random_state(next(model.parameters()).device).values()
    numpys: Any = np.random.get_state(legacy=False)["state"]
    arrays = (np.asarray(each).tobytes() for each in (*torchs, *numpys.values()))
    return hash(random.getstate()), *map(hash, arrays)


@attrs.define
class Disturbance:
    """Once the block is over, whether the passes in it had changed anything."""

    happened: bool = False


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[Disturbance]:
    """Undo what the passes in a block do to the model and to the random numbers.

    If they do nothing, nothing is written, so other threads may be using the model.
    """
    device, disturbance = next(model.parameters()).device, Disturbance()
    owners = [each for each in _reachable(model) if isinstance(each, type | types.FunctionType)]
    variables = [variable for owner in owners for variable in _variables(owner)]
    snapshot = BeforePass(device, model, *(variable.value for variable in variables))
    before, weights = contents(model), _CopyOnWrite(model)
    try:
        with weights:
            yield disturbance
    finally:
        weights.restore()
        disturbance.happened = contents(model) != before
        if disturbance.happened:
            snapshot.restore()
            for variable in variables:
                with contextlib.suppress(AttributeError, TypeError):  # An enum's are constant.
                    variable.assign(variable.value)


class _CopyOnWrite(TorchFunctionMode):
    """Keeps a copy of each weight that a pass writes to, and of no other."""

    def __init__(self, model: nn.Module) -> None:
        dense = filter(is_dense, model.parameters())
        self._unwritten = {p.untyped_storage().data_ptr(): p for p in dense}
        self._copies: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        assigns = name.startswith(("__set", "__i")) and name not in ("__int__", "__index__")
        in_place = assigns or (name.endswith("_") and not name.endswith("__"))
        if in_place or "out" in kwargs:
            for target in filter(is_dense, tensors_in(args[:1] if in_place else kwargs["out"])):
                weight = self._unwritten.pop(target.untyped_storage().data_ptr(), None)
                if weight is not None:
                    self._copies[weight] = weight.detach().clone()
        return func(*args, **kwargs)

    def restore(self) -> None:
        for weight, values in self._copies.items():
            weight.data.copy_(values)
