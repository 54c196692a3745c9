"""Counts the arithmetic of whatever runs, so that the figure is right for any part.

As is usual, it counts matrix products, attention and convolutions, and nothing elementwise.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from lmloom._interfaces.batch import Batch
from lmloom._training.parallel import Parallel


def _attention(q: Tensor, k: Tensor, v: Tensor, *_: object) -> int:
    return 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def _recurrence(x: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * math.prod(x.shape[:-1]) * sum(each.numel() for each in weights if each.ndim == 2)


# torch has no formula for these. A backward pass is two products for each of the forward pass, and
# that of fused attention computes the scores again.
_FORMULAS: dict[str, Callable[..., float]] = {
    "addmm_": lambda _, a, b, *rest: 2 * a.numel() * b.shape[1],
    "baddbmm_": lambda _, a, b, *rest: 2 * a.numel() * b.shape[2],
    "mv": lambda a, b: 2 * a.numel(),
    "_linear_pointwise": lambda x, weight, *_: 2 * x.numel() * len(weight),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda _, *qkv: 2.5 * _attention(*qkv),
    "mkldnn_rnn_layer": lambda x, *rest: _recurrence(x, rest[:2]),
    "mkldnn_rnn_layer_backward": lambda x, *rest: 2 * _recurrence(x, rest[:2]),
    "_cudnn_rnn": lambda x, weights, *_: _recurrence(x, weights),
    "_cudnn_rnn_backward": lambda x, weights, *_: 2 * _recurrence(x, weights),
}


class Counter(TorchDispatchMode):
    """torch's own FlopCounterMode lacks the CPU's kernels, and takes seconds to import."""

    total = 0.0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket
        if name.__name__ in _FORMULAS:
            self.total += _FORMULAS[name.__name__](*args)
        elif name in flop_registry:
            self.total += flop_registry[name](*args, **kwargs or {}, out_val=result)
        return result


@attrs.define
class FlopMeter:
    """Counting is slow. So it counts steps 1, 2, 4 and so on, if their batches have a new shape.

    Other steps cost what the last of those did: `per_input` for each id, and `per_update` besides.
    """

    total: float | None = 0.0  # None in a run that began without a count
    per_input: float = 0.0
    per_update: float = 0.0
    shape: Sequence[int] = ()
    _counter: Counter | None = None

    @contextlib.contextmanager
    def step(self, number: int, batch: Batch, parallel: Parallel[Any]) -> Iterator[None]:
        inputs = batch.ids.numel()
        if number.bit_count() == 1 and list(batch.ids.shape) != list(self.shape):
            compiles = "torch._dynamo" in sys.modules  # A compiled graph would hide its work.
            eager = (
                torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext()
            )
            self.per_update, self.shape = 0.0, list(batch.ids.shape)
            with eager, Counter() as self._counter:  # type: ignore[no-untyped-call]
                yield
            passes, self._counter = self._counter.total - self.per_update, None
            self.per_input = parallel.world.total(round(passes)) / inputs
            if parallel.sharded:
                self.per_update = parallel.world.total(round(self.per_update))
        else:
            yield
        if self.total is not None:
            self.total += self.per_input * inputs + self.per_update

    @contextlib.contextmanager
    def updating(self, sign: int = 1) -> Iterator[None]:
        """Round the optimizer's step, and with the sign -1 round each of its closure's passes."""
        before = self._counter.total if self._counter else 0.0
        yield
        self.per_update += sign * (self._counter.total - before) if self._counter else 0.0

    def state_dict(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, _: field.name != "_counter")
