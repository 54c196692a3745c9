"""Spreads some work over this process's share of the cores."""

import collections
import contextlib
import functools
import itertools
import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from typing import Any

import psutil

from lmloom._errors import LmloomError
from lmloom._registry.discovery import catalog

Function = Callable[..., None]

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
_SETTINGS = _ONE_THREAD | {"TOKENIZERS_PARALLELISM": "false", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}


def spread(function: Function, tool: Any, tasks: Iterator[Any], *, worthwhile: bool) -> None:
    """`function(*task, tool)` for each task, of which few are in memory at a time.

    It is done here if the work is not `worthwhile` to send, or the tool cannot be sent.
    """
    if not (first := list(itertools.islice(tasks, 1))):
        return
    tasks = itertools.chain(first, tasks)
    if worthwhile and (count := _cores()) > 1:
        with _processes(count) as executor:
            if pickled := _sendable(tool, executor):
                _pipe(functools.partial(executor.submit, _call, function, pickled), tasks, count)
    for task in tasks:
        function(*task, tool)


def _cores() -> int:
    import loky

    return int(loky.cpu_count()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextlib.contextmanager
def _processes(count: int) -> Iterator[Any]:
    import loky

    executor = loky.ProcessPoolExecutor(
        count, initializer=_obey, initargs=(os.getpid(),), env=_SETTINGS
    )
    try:
        yield executor
    except BrokenExecutor:
        raise LmloomError(
            "a tokenising process died. Run the command again, and it will go on from there. If "
            "the memory ran out, set LOKY_MAX_CPU_COUNT to fewer processes."
        ) from None
    finally:
        executor.shutdown(kill_workers=True)


def _obey(parent: int) -> None:
    """Ctrl-C is for it to handle, and a worker ends when it does."""

    def watch() -> None:
        while getattr(psutil.Process().parent(), "pid", None) == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _sendable(tool: Any, executor: Any) -> bytes | None:
    import cloudpickle

    with contextlib.suppress(Exception):  # Pickling may raise anything.
        executor.submit(_try, pickled := cloudpickle.dumps(tool)).result()
        return bytes(pickled)
    return None


def _pipe(submit: Callable[[Any], Future[list[Warning]]], tasks: Iterator[Any], count: int) -> None:
    waiting = collections.deque(map(submit, itertools.islice(tasks, 2 * count)))
    while waiting:
        for warning in waiting.popleft().result():
            warnings.warn(warning, stacklevel=1)
        waiting.extend(map(submit, itertools.islice(tasks, 1)))


@functools.lru_cache(1)
def _unpickled(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except ImportError:
        with warnings.catch_warnings(action="ignore"):
            catalog()  # It imports the files that registry.toml names.
        return pickle.loads(pickled)


def _try(pickled: bytes) -> None:
    _unpickled(pickled)


def _call(function: Function, pickled: bytes, task: Any) -> list[Warning | str]:
    with warnings.catch_warnings(record=True, action="default") as caught:
        function(*task, _unpickled(pickled))
    return [each.message for each in caught]
