"""How a module deep inside a model adds a term to the loss, or a figure to the history."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor


class Report(NamedTuple):
    name: str
    value: Tensor
    weight: float


class _Listener(NamedTuple):
    reports: list[Report]
    in_any_mode: bool


_listener: ContextVar[_Listener | None] = ContextVar("listener", default=None)


def report(name: str, value: Tensor | float, *, weight: float = 0.0) -> None:
    """Log a scalar. From a `forward` it is a mean over the batch, and with `weight` a penalty.

    A penalty adds `weight * value` to the mean training loss, and never to a held-out figure.
    A pass without gradients, such as a teacher's, reports nothing.
    """
    if (listener := _listener.get()) and (listener.in_any_mode or torch.is_grad_enabled()):
        listener.reports.append(Report(name, torch.as_tensor(value), weight))


@contextlib.contextmanager
def collecting(*, pass_on: float | None = 0.0, in_any_mode: bool = False) -> Iterator[list[Report]]:
    """Collect the reports made in a block. Outer blocks hear them too, unless `pass_on` is None.

    It scales their weights. With `in_any_mode`, those made without gradients count as well.
    """
    reports: list[Report] = []
    token = _listener.set(_Listener(reports, in_any_mode))
    try:
        yield reports
    finally:
        _listener.reset(token)
    for name, value, weight in reports if pass_on is not None else ():
        report(name, value, weight=weight * (pass_on or 0))


def penalised(total: Tensor, reports: list[Report], terms: int) -> Tensor:
    """A summed loss of so many terms, with the penalties among `reports`."""
    return sum((weight * value * terms for _, value, weight in reports if weight), total)
