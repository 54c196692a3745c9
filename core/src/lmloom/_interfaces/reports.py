"""How a module deep inside a model adds a term to the loss, or a figure to the history."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor


class Report(NamedTuple):
    name: str
    value: Tensor
    weight: float


_listeners: ContextVar[tuple[list[Report], ...]] = ContextVar("listeners", default=())


def report(name: str, value: Tensor, *, weight: float = 0.0) -> None:
    """From a `forward`, log a scalar that is a mean over the batch. With `weight` it is a penalty.

    A penalty adds `weight * value` to the mean training loss, and never to a held-out figure.
    """
    for reports in _listeners.get():
        reports.append(Report(name, value, weight))


@contextlib.contextmanager
def listening() -> Iterator[list[Report]]:
    reports: list[Report] = []
    token = _listeners.set((*_listeners.get(), reports))
    try:
        yield reports
    finally:
        _listeners.reset(token)
