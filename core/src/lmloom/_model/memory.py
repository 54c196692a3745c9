"""Refusals and advice for a model or a batch that does not fit in memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

from lmloom._errors import LmloomError
from lmloom._interfaces.spec import Spec, TrainOptions
from lmloom._runtime.devices import pick_device

MOST_TENSORS = 50_000  # The largest public transformers have about a thousand.

_ACTIVATIONS = 4  # vectors that even the smallest encoder holds for each token
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn}


class _Budget(TorchFunctionMode):
    """Adds up new tensors, and stops before they outgrow the machine."""

    def __init__(self, copies: float) -> None:
        self.tensors, self.bytes, self.limit = 0, 0, psutil.virtual_memory().total // copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES and args:
            self.tensors += 1
            dtype = (kwargs or {}).get("dtype")
            self.bytes += torch.empty(*args, dtype=dtype, device="meta").nbytes
            if self.bytes > self.limit or self.tensors > MOST_TENSORS:
                raise MemoryError
        return func(*args, **kwargs or {})


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("can't allocate memory", "out of memory", "size calculation overflowed")
    return isinstance(error, MemoryError | OverflowError) or any(s in str(error) for s in signs)


@contextlib.contextmanager
def within_memory(copies: float) -> Iterator[None]:
    """Refuses a model unless so many `copies` of it would fit."""
    try:
        with _Budget(copies) as budget:
            yield
    except (RuntimeError, MemoryError, OverflowError) as error:
        if not _is_out_of_memory(error):
            raise
        needed = copies * budget.bytes / 1e9
        size = ""
        if needed > 0.1:
            size = f": its first {budget.tensors:,} tensors need {needed:,.1f} GB"
        raise LmloomError(
            f"this model does not fit in memory{size}. Lower its sizes, vocabulary or context."
        ) from None


def refuse_if_batch_too_large(spec: Spec, rows: int, row_tokens: float, *, processes: int) -> None:
    """Refuse a step that cannot possibly fit, since a process that fills the memory is killed."""
    options, on_cpu = spec.train, pick_device(spec.train.device).type == "cpu"
    needed = 16 * rows * row_tokens  # the ids and the targets of a step
    if on_cpu and not options.pass_tokens:
        pass_tokens = min(options.batch_size, rows) * row_tokens / processes
        needed += _ACTIVATIONS * 4 * pass_tokens * spec.encoder.output_width
    if needed > (memory := psutil.virtual_memory().total):
        raise LmloomError(
            f"a step of {rows:,} rows needs at least {needed / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f} GB. Lower train.batch_size."
        )


@contextlib.contextmanager
def advising_on_memory(options: TrainOptions) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        size, ways = options.batch_size, ["a smaller model or model.context"]
        if not options.recompute:
            ways.insert(0, "--set train.recompute=true")
        divisors = (n for n in range(2, min(size, 10**4) + 1) if size % n == 0)
        if parts := next(divisors, None):
            ways.insert(
                0,
                f"--set train.batch_size={size // parts} --set train.accumulate="
                f"{options.accumulate * parts}, which keeps the effective batch size",
            )
        raise LmloomError(f"out of memory. Try {'; or '.join(ways)}.") from error
