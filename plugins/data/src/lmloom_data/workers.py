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
from concurrent.futures import BrokenExecutor
from typing import Any

import psutil

import lmloom

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
_SETTINGS = _ONE_THREAD | {"TOKENIZERS_PARALLELISM": "false", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}


def spread(
    function: Callable[..., None], tool: Any, tasks: Iterator[Any], *, worthwhile: bool
) -> None:
    """Call `function(*task, tool)` for each task, of which few are in memory at a time.

    The work is done here if it is not `worthwhile` to send, or if the tool cannot be sent.
    """
    first = list(itertools.islice(tasks, 1))
    tasks = itertools.chain(first, tasks)
    if first and worthwhile and _cores() > 1:
        _send(function, tool, tasks)
    for task in tasks:
        function(*task, tool)


def _cores() -> int:
    import loky

    return int(loky.cpu_count()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _send(function: Callable[..., None], tool: Any, tasks: Iterator[Any]) -> None:
    import cloudpickle
    import loky

    pool = loky.ProcessPoolExecutor(
        _cores(), initializer=_end_with, initargs=(os.getpid(),), env=_SETTINGS
    )
    with contextlib.ExitStack() as stack:
        stack.callback(pool.shutdown, kill_workers=True)
        try:
            pickled = cloudpickle.dumps(tool)
            pool.submit(_call, id, pickled, ()).result()
        except Exception:  # Pickling may raise anything.
            return
        futures = (pool.submit(_call, function, pickled, task) for task in tasks)
        try:
            waiting = collections.deque(itertools.islice(futures, 2 * _cores()))
            while waiting:
                for warning in waiting.popleft().result():
                    warnings.warn(warning, stacklevel=1)
                waiting.extend(itertools.islice(futures, 1))
        except BrokenExecutor:
            raise lmloom.LmloomError(
                "a tokenising process died. Run the command again, and it will go on from there. "
                "If the memory ran out, set LOKY_MAX_CPU_COUNT to fewer processes."
            ) from None


def _end_with(parent: int) -> None:
    """Leave Ctrl-C to the parent. loky's workers would outlive it if it were killed."""

    def watch() -> None:
        while getattr(psutil.Process().parent(), "pid", None) == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@functools.lru_cache(1)
def _unpickled(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except ImportError:
        with warnings.catch_warnings(action="ignore"):
            lmloom.list_parts()  # It imports the files that registry.toml names.
        return pickle.loads(pickled)


def _call(function: Callable[..., object], pickled: bytes, task: Any) -> list[Warning | str]:
    with warnings.catch_warnings(record=True, action="default") as caught:
        function(*task, _unpickled(pickled))
    return [warning.message for warning in caught]
