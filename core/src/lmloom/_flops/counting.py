"""Starts a count, and watches for what torch's dispatcher never hears of."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from lmloom._flops.counter import TORCH, Counter
from lmloom._flops.formulas import attention
from lmloom._flops.masks import visible_share

_RAW_MEMORY = ("data_ptr", "numpy", "__array__", "__dlpack__")


@contextlib.contextmanager
def counting() -> Iterator[Counter]:
    with contextlib.ExitStack() as stack:
        counter = stack.enter_context(Counter())
        stack.enter_context(_Calls(counter, stack)).switch_off_compiler()
        yield counter


class _Calls(TorchFunctionMode):
    """Sees memory that leaves torch, as for a Triton kernel, and operators that take functions."""

    def __init__(self, counter: Counter, stack: contextlib.ExitStack) -> None:
        self.counter, self.stack, self.may_compile = counter, stack, True

    def switch_off_compiler(self) -> None:
        """A compiled graph would hide its work. A part may import the compiler at any moment."""
        if hasattr(sys.modules.get("torch._dynamo"), "set_stance"):
            with contextlib.suppress(RuntimeError):  # It refuses inside a compiled function.
                self.stack.enter_context(torch.compiler.set_stance("force_eager"))
                self.may_compile = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__get__":  # Such as `x.shape`, which is half of all calls.
            return func(*args)
        if self.may_compile and "torch._dynamo" in sys.modules:
            self.switch_off_compiler()
        if isinstance(func, HigherOrderOperator):
            return torch.compiler.disable(self._higher_order)(func, args, kwargs or {})
        if func.__name__ in _RAW_MEMORY and args[0].is_floating_point() and args[0].ndim:
            caller = sys._getframe(1).f_code
            if not caller.co_filename.startswith(TORCH) or caller.co_name in _RAW_MEMORY:
                self.counter.miss(f"what is done outside torch after `{func.__name__}`")
        return func(*args, **kwargs or {})

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Only torch's compiler finds the weights that such an operator's functions close over."""
        flops = 0.0
        if func.name() == "flex_attention":
            with _disable_current_modes():
                flops, args = _flex_attention(*args), args[:7]  # The rest are for those weights.
        else:
            self.counter.miss(f"the operator {func.name()}")
        with (
            self.counter.covering(flops, 2 * flops, declared=False),
            _disable_current_modes(),
            torch.compiler.set_stance("default"),
            torch._dynamo.utils.disable_cache_limit(),
        ):
            return torch.compile(_call, backend="eager", fullgraph=True)(func, args, kwargs)


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _flex_attention(q: Tensor, k: Tensor, v: Tensor, _: Any, blocks: Any, *rest: Any) -> float:
    from torch.nn.attention.flex_attention import create_mask

    rows, heads, queries, _ = q.shape
    mask = create_mask(blocks[-1], rows, heads, queries, k.shape[2], q.device)
    return attention(q, v, visible_share(mask, queries, k.shape[2], causal=False))
