"""How a fast path proves itself on the model at hand.

Inside a `Probe`, which leaves the model as it was, the fast path and the plain one both run, and
their results have to `agree`. The model's `Verdicts` remember the outcome until the model changes.
"""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import logging
import random
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lmloom._interfaces.batch import tensors_in
from lmloom._interfaces.spec import Spec
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._model.snapshot import SCALARS, BeforePass, attributes_of, is_a_parts_code, modes_of
from lmloom._runtime.devices import random_state

EXACT, ROUNDED = 2e-4, 5e-2
"""How far two results may differ, as a share of the largest entry: in float32, and in 16 bits."""

Stepping = Literal["capacity", "state", "none"]
"""Which rows can share a step: any, those at one position, or none, as each needs a whole pass."""

_OPAQUE = (types.ModuleType, types.FrameType, logging.Logger, Spec, Tokenizer)
_MOST_OBJECTS, _SAMPLE = 100_000, 1024


def tolerance(model: nn.Module) -> float:
    """How far a model's results may differ. With narrow matrices, only a CPU is still exact."""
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


@attrs.define
class Verdicts:
    """The fast paths that a model has passed or failed. `replays` goes by the shape of a step."""

    version: Hashable = None
    stepping: Stepping | None = None
    resumes: bool | None = None  # whether a prompt may go on from an earlier state
    checks: bool | None = None  # whether a pass may read a draft, and take it back
    packs: bool | None = None  # whether prompts may share a row
    replays: dict[Hashable, bool] = attrs.Factory(dict)

    @staticmethod
    def of(model: nn.Module) -> "Verdicts":
        """Find a model's verdicts. A watched one proves nothing, and keeps its way of stepping."""
        last = _verdicts.get(model, Verdicts())
        if is_watched(model):
            return attrs.evolve(last, version=None, replays={})
        if (version := _version(model)) != last.version:
            _verdicts[model] = Verdicts(version)
        return _verdicts[model]


_verdicts = weakref.WeakKeyDictionary[nn.Module, Verdicts]()


def is_watched(model: nn.Module) -> bool:
    """Whether hooks or a FLOP count must see each pass, or autocast is on and may end."""
    hooks = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    hooks += (module._forward_hooks or module._forward_pre_hooks for module in modes_of(model))
    mixed = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return any(hooks) or mixed or is_in_torch_dispatch_mode()


@torch.no_grad()
def _version(model: nn.Module) -> Hashable:
    """A hash that changes with any module, attribute or weight. Zeros may have hidden a fault.

    torch does not count a write to `weight.data`, so each weight's first value is read too.
    """
    marks: list[object] = []
    firsts = collections.defaultdict[torch.device, list[Tensor]](list)
    for module in modes_of(model):
        marks += type(module), *map(id, vars(module).values()), *map(id, module._buffers.values())
        for weight in module._parameters.values():
            if type(weight) is nn.Parameter and weight.layout is torch.strided and weight.numel():
                marks.append(weight.is_inference() or weight._version)
                firsts[weight.device].append(weight.as_strided((1,), (1,)))
    values = (tuple(torch.cat(on_device).tolist()) for on_device in firsts.values())
    return hash((*marks, *firsts, *values))


class Probe(TorchFunctionMode):
    """A block of extra passes. What they do to the model and to the random numbers is undone.

    Afterwards `had_effects` says whether they had done anything. If not, nothing is written, so
    other threads may be using the model. A large weight is copied only if a pass writes to it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.had_effects, self._model, self._before = False, model, fingerprint(model)
        self._variables = [pair for owner in _reachable(model) for pair in _variables(owner)]
        device = next(model.parameters()).device
        self._snapshot = BeforePass(device, model, *(value for value, _ in self._variables))
        weights = filter(_is_dense, model.parameters())
        self._unwritten = {weight.untyped_storage().data_ptr(): weight for weight in weights}
        self._copies: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        assigns = name.startswith(("__set", "__i")) and name not in ("__int__", "__index__")
        in_place = assigns or (name.endswith("_") and not name.endswith("__"))
        if in_place or "out" in kwargs:
            for target in filter(_is_dense, tensors_in(args[:1] if in_place else kwargs["out"])):
                weight = self._unwritten.pop(target.untyped_storage().data_ptr(), None)
                if weight is not None:
                    self._copies[weight] = weight.detach().clone()
        return func(*args, **kwargs)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        for weight, values in self._copies.items():
            weight.data.copy_(values)
        self.had_effects = fingerprint(self._model) != self._before
        if self.had_effects:
            self._snapshot.restore()
            for value, assign in self._variables:
                with contextlib.suppress(AttributeError, TypeError):  # An enum's are constant.
                    assign(value)


def fingerprint(model: nn.Module) -> list[object]:
    """All that a pass may change, to compare with the same after it.

    That is whatever can be reached from the model, from its classes, and from the closures and
    globals that their methods name, and the state of the random numbers. Tensors give checksums.
    """
    torchs = random_state(next(model.parameters()).device).values()
    numpys: Any = np.random.get_state(legacy=False)["state"]
    found: list[object] = [np.asarray(state).tobytes() for state in (*torchs, *numpys.values())]
    found.append(random.getstate())
    sums = collections.defaultdict[torch.device, list[Tensor]](list)
    for value in _reachable(model):
        if not isinstance(value, Tensor):
            found.append(value if type(value) in SCALARS else type(value))
        else:
            found += id(value), value.shape
            if _is_dense(value):
                found.append(value.data_ptr())
                sums[value.device].append(_checksum(value))
    return found + [repr(torch.stack(on_device).tolist()) for on_device in sums.values()]


def _is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, with at least one value in its own memory."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.numel() > 0 and torch._C._has_storage(tensor) and not tensor.is_meta


def _checksum(tensor: Tensor) -> Tensor:
    """A weighted sum of a tensor's values. A weight is sampled, as all of it would be slow."""
    values = tensor.detach()
    if isinstance(tensor, nn.Parameter) and values.is_contiguous():
        values = values.view(-1)[:: values.numel() // _SAMPLE | 1]
    values = (values.abs() if values.is_complex() else values).float().flatten()
    return values.nan_to_num(0, 0, 0) @ torch.linspace(1, 2, len(values), device=values.device)


def _reachable(model: nn.Module) -> Iterator[object]:
    queue, seen = collections.deque[object]([model]), dict[int, object]()
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if type(value) in SCALARS:
            yield value
        elif id(value) not in seen and not isinstance(value, _OPAQUE):
            seen[id(value)] = value
            yield value
            queue += _inside(value)


def _inside(value: Any) -> Iterable[object]:
    """The objects that a value holds. Where Python cannot see those, something that shows them."""
    if isinstance(value, Tensor):
        return ()
    if isinstance(value, nn.Module):
        return type(value), value._parameters, *attributes_of(value).values()
    if isinstance(value, dict):
        return *value, *value.values()
    if isinstance(value, type | types.FunctionType):
        bases = getattr(value, "__bases__", ()) if is_a_parts_code(value) else ()
        return *bases, *(held for held, _ in _variables(value))
    if isinstance(value, np.ndarray | np.generic):
        return [hash(value.tobytes())]
    if isinstance(value, torch.Generator):
        return [value.get_state().numpy().tobytes()]
    if isinstance(value, random.Random | np.random.BitGenerator | np.random.RandomState):
        return [repr(value.__getstate__())]
    return [repr(value)] if isinstance(value, itertools.count) else gc.get_referents(value)


def _variables(code: object) -> Iterator[tuple[object, Callable[[object], None]]]:
    """The attributes of a part's class, or the variables that its function names, with setters."""
    if isinstance(code, type) and is_a_parts_code(code):
        for name, value in vars(code).items():
            if name == "__call__" or not name.startswith(("__", "_abc")):
                yield value, functools.partial(setattr, code, name)
    elif isinstance(code, types.FunctionType) and is_a_parts_code(code):
        scope = code.__globals__
        for name in filter(scope.__contains__, _globals_in(code.__code__)):
            yield scope[name], functools.partial(scope.__setitem__, name)
        for cell in code.__closure__ or ():
            for value in gc.get_referents(cell):  # It may be empty.
                yield value, functools.partial(setattr, cell, "cell_contents")
        for name in ("__defaults__", "__dict__"):
            yield getattr(code, name), functools.partial(setattr, code, name)


@functools.cache
def _globals_in(code: types.CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname]
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*dict.fromkeys(itertools.chain(names, *map(_globals_in, inner)))]
