"""Extra passes that compare a fast path with the plain one, and leave the model as it was."""

import collections
import contextlib
import gc
import itertools
import logging
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmloom._config.spec import Spec
from lmloom._interfaces.state import tensors_in
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._model.snapshot import Snapshot
from lmloom._runtime.devices import random_state, set_random_state

EXACT, ROUNDED = 2e-4, 5e-2
"""How far two results may differ, as a share of the largest entry: in float32, and in 16 bits."""

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "attr", "lmloom"}
_ATOMS = {type(None), bool, int, float, str, bytes}
_OPAQUE = (types.ModuleType, types.FrameType, logging.Logger, Spec, Tokenizer)
_TORCHS_OWN = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
_MOST_OBJECTS, _SAMPLE = 100_000, 1024


def tolerance(model: nn.Module) -> float:
    """A CPU computes in float32 with narrow matrices, and a GPU rounds the other factor too."""
    on_cpu = next(model.parameters()).is_cpu
    sizes = {p.itemsize for p in model.parameters() if p.is_floating_point()}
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
    queue, seen = collections.deque[object]([model]), dict[int, object]()
    sums = collections.defaultdict[torch.device, list[Tensor]](list)
    while queue and len(seen) < _MOST_OBJECTS:
        if type(value := queue.popleft()) in _ATOMS:
            found.append(value)
        elif id(value) not in seen and not isinstance(value, _OPAQUE):
            seen[id(value)] = value
            if isinstance(value, Tensor):
                found += id(value), value.shape
                if is_dense(value):
                    found.append(value.data_ptr())
                    sums[value.device].append(_checksum(value))
            else:
                found.append(type(value))
                queue += _inside(value)
    return found + [repr(torch.stack(each).tolist()) for each in sums.values()]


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
        return _named_by(value)
    if isinstance(value, np.ndarray | np.generic):
        return [hash(value.tobytes())]
    if isinstance(value, torch.Generator):
        return [value.get_state().numpy().tobytes()]
    if isinstance(value, random.Random | np.random.BitGenerator | np.random.RandomState):
        return [repr(value.__getstate__())]
    return [repr(value)] if isinstance(value, itertools.count) else gc.get_referents(value)


def _named_by(code: type | types.FunctionType) -> Iterable[object]:
    """A library's own variables, such as its caches, change no result."""
    is_library = str(code.__module__).partition(".")[0] in _LIBRARIES
    if isinstance(code, type):
        own = (v for name, v in vars(code).items() if not name.startswith(("__", "_abc")))
        return () if is_library else (*code.__bases__, vars(code).get("__call__"), *own)
    if is_library:
        return ()
    names = (name for name in code.__code__.co_names if name in code.__globals__)
    return code.__closure__, code.__defaults__, vars(code), *map(code.__globals__.get, names)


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
    before, snapshot, weights = contents(model), Snapshot(model), _CopyOnWrite(model)
    torchs, pythons, numpys = random_state(device), random.getstate(), np.random.get_state()
    try:
        with weights:
            yield disturbance
    finally:
        weights.restore()
        disturbance.happened = contents(model) != before
        if disturbance.happened:
            snapshot.restore()
            set_random_state(torchs, device)
            random.setstate(pythons)
            np.random.set_state(numpys)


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
