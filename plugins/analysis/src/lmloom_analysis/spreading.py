"""Spreads independent runs over processes, a cluster or any executor.

A run's arithmetic depends on its number of threads, and on nothing else about where it ran.
"""

import concurrent.futures
import contextlib
import functools
import os
import queue
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import attrs

import lmloom
from lmloom_analysis import workers

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

MOST_JOBS = 1000
_SLURM_JOBS = 16
_IN_TURN = threading.Lock()  # Torch's threads and the warnings' filters belong to a whole process.


class Pool:
    """Each of its workers takes one call at a time. With none, calls run here, as they come."""

    def __init__(self, own: Iterable[workers.Worker] = (), threads: int = 1) -> None:
        self.workers, self.threads = list(own), threads
        self._idle: queue.Queue[workers.Worker] = queue.Queue()  # It serves its callers in turn.
        self._closed, self._warned = threading.Event(), set[str]()
        for worker in self.workers:
            self._idle.put(worker)

    @property
    def jobs(self) -> int:
        return len(self.workers) or 1

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """On the next idle worker. Whatever goes wrong there comes back as an `LmloomError`."""
        return self.timed(function, *args, **kwargs)[0]

    def timed(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> tuple[R, float]:
        """With the seconds that each call spends in starting, as a job of Slurm's does."""
        if not self.workers:
            return function(*args, **kwargs), 0
        task = functools.partial(_reply, functools.partial(function, *args, **kwargs), self.threads)
        with self._worker() as worker:
            start = time.monotonic()
            reply: _Reply = worker.run(task)
            start_up = 0 if worker.lasting else time.monotonic() - start - reply.seconds
        for message in reply.warnings:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=1)
        if reply.error:
            raise reply.error
        return reply.value, start_up

    def map(self, function: Callable[[T], R], items: Iterable[T], at_once: int = 0) -> list[R]:
        """Each in a thread of this process, from which it can `call`. All end before any raises."""
        if not (items := list(items)) or not self.workers:
            return list(map(function, items))
        threads = ThreadPoolExecutor(at_once or min(len(items), MOST_JOBS))
        try:
            futures = [threads.submit(function, item) for item in items]
            concurrent.futures.wait(futures)
            return [future.result() for future in futures]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self._closed.set()
        for worker in self.workers:
            worker.stop()

    @contextlib.contextmanager
    def _worker(self) -> Iterator[workers.Worker]:
        worker = self._idle.get()
        try:
            if not self._closed.is_set():
                yield worker
        except Exception as error:
            if not self._closed.is_set():
                raise _portable(error) from error
        finally:
            self._idle.put(worker)
            if self._closed.is_set():  # The run was stopped, and must not be recorded as failed.
                raise lmloom.Interrupted("Stopped.")


@contextlib.contextmanager
def spread(
    folder: Path,
    jobs: int | None,
    threads: int | None,
    executor: str | Executor | None,
    device: str = "auto",
) -> Iterator[Pool]:
    """`jobs` workers with `threads` each. If none of the three is given, there are no workers."""
    for name, count in (("jobs", jobs), ("threads", threads)):
        if count is not None and not 1 <= count <= MOST_JOBS:
            raise lmloom.LmloomError(f"--{name} is from 1 to {MOST_JOBS:,}, not {count}")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise lmloom.LmloomError("each run has one process, so use --jobs, and not torchrun")
    alone, threads = not (jobs or threads or executor), threads or 1
    own = () if alone else _workers(folder, jobs, threads, executor or "local", device)
    with contextlib.closing(Pool(own, threads)) as pool:
        yield pool


def _workers(
    folder: Path, jobs: int | None, threads: int, executor: str | Executor, device: str
) -> Iterable[workers.Worker]:
    if executor == "slurm":
        return [workers.Slurm(folder / ".slurm", threads) for _ in range(jobs or _SLURM_JOBS)]
    if executor == "local":
        return workers.processes(jobs or workers.room(threads, device), threads, device)
    if isinstance(executor, str):
        raise lmloom.LmloomError(f'there is no executor "{executor}". Choose from: local, slurm.')
    return [workers.Borrowed(executor) for _ in range(jobs or workers.room(threads, device))]


@attrs.define
class _Reply:
    value: Any = None
    seconds: float = 0.0
    error: lmloom.LmloomError | None = None
    warnings: list[str] = attrs.Factory(list)


def _reply(task: Callable[[], Any], threads: int) -> _Reply:
    import torch

    reply = _Reply()
    with _IN_TURN, warnings.catch_warnings(record=True) as caught:
        before, start = torch.get_num_threads(), time.monotonic()
        torch.set_num_threads(threads)
        try:
            reply.value = task()
        except (Exception, lmloom.Interrupted) as error:  # A scheduler may stop just this run.
            reply.error = _portable(error)
        finally:
            torch.set_num_threads(before)
    reply.seconds = time.monotonic() - start
    reply.warnings = [str(each.message) for each in caught]
    return reply


def _portable(error: BaseException) -> lmloom.LmloomError:
    """Another exception may not survive pickling, and its traceback never does."""
    if type(error) in (lmloom.LmloomError, lmloom.SpecError, lmloom.Diverged):
        assert isinstance(error, lmloom.LmloomError)
        return error
    if isinstance(error, lmloom.Interrupted):
        return lmloom.LmloomError(str(error))
    *_, last = traceback.extract_tb(error.__traceback__)
    return lmloom.LmloomError(
        f"{type(error).__name__}: {error} ({last.filename}, line {last.lineno})"
    )
