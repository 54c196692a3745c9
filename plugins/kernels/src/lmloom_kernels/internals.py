"""torch's own threads, and a watch on whether repeating a step's calls would be the next step."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# These hand a tensor's values to Python, and the dispatcher never hears of it.
_ESCAPES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__repr__"}
_UNSTEADY = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}

_aten = torch.ops.aten
RESHAPES = {
    getattr(operator, overload)
    for operator in (_aten.squeeze_, _aten.unsqueeze_, _aten.transpose_, _aten.t_, _aten.detach_)
    for overload in operator.overloads()
}
"""These change how a tensor views its memory, and compute nothing."""


class Watch(TorchDispatchMode):
    """`repeatable` ends if a value reaches Python, decides a shape, or comes from Python."""

    repeatable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would import the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.index.Tensor:
            self.repeatable &= all(index.dtype != torch.bool for index in tensors_in(args[1]))
        elif func is _aten.lift_fresh.default or not _UNSTEADY.isdisjoint(func.tags):
            self.repeatable &= func in RESHAPES
        return func(*args, **kwargs or {})


class Calls(TorchFunctionMode):
    """Completes a `Watch`. A `stand_in` may answer a call in torch's place."""

    def __init__(self, watch: Watch, stand_in: Callable[..., Tensor | None] | None = None) -> None:
        self.watch, self.stand_in = watch, stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.watch.repeatable &= getattr(func, "__name__", None) not in _ESCAPES
        result = self.stand_in and self.stand_in(func, args, kwargs or {})
        return func(*args, **kwargs or {}) if result is None else result


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


@functools.cache
def parallel_for() -> int:
    """The address of torch's parallel loop, from its stable C interface, or 0."""
    for path in Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"):
        if path.suffix in (".so", ".dylib", ".dll"):
            function = ctypes.CDLL(str(path)).torch_parallel_for
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0
