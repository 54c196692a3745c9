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


_heard: ContextVar[list[Report] | None] = ContextVar("heard", default=None)


def report(name: str, value: Tensor, *, weight: float = 0.0) -> None:
    """From a `forward`, log a scalar that is a mean over the batch. With `weight` it is a penalty.

    A penalty adds `weight * value` to the mean training loss, and never to a held-out figure.
    A pass without gradients, such as a teacher's, reports nothing.
    """
    if (reports := _heard.get()) is not None and torch.is_grad_enabled():
        reports.append(Report(name, value, weight))


@contextlib.contextmanager
def listening(pass_on: float = 0.0) -> Iterator[list[Report]]:
    """Collect the reports made in a block. Outer blocks hear them too, their weights scaled."""
    reports: list[Report] = []
    token = _heard.set(reports)
    try:
        yield reports
    finally:
        _heard.reset(token)
    for name, value, weight in reports:
        report(name, value, weight=weight * pass_on)


def penalised(total: Tensor, reports: list[Report], terms: int) -> Tensor:
    """A summed loss of so many terms, with the penalties among `reports`."""
    return sum((weight * value * terms for _, value, weight in reports if weight), total)
