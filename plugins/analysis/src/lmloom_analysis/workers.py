"""The places where a run can happen. Each imports its engine when it is first needed."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from pathlib import Path
from typing import Any, Protocol

import lmloom

Task = Callable[[], Any]

# glibc is to keep freed memory, as it does under the `lmloom` command.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
# loky would take a larger model for a leak, and replace the process.
_NO_LEAK_CHECK = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
_POLL = 0.2  # seconds
_POLLS_TO_ASK = 150  # between questions to Slurm


class Worker(Protocol):
    lasting: bool
    """One process serves many tasks, so that it starts Python and fits a tokenizer once."""

    def run(self, task: Task) -> Any:
        """Wait for its result."""

    def stop(self) -> None:
        """From another thread, at any time."""


def room(threads: int, device: str = "auto") -> int:
    """How many runs this machine has room for: one on each GPU, or else on so many cores."""
    import loky
    import torch

    if device.startswith("cuda:"):
        return 1
    cores = min(torch.get_num_threads(), int(loky.cpu_count()))
    return len(_gpus_for(device)) or max(cores // threads, 1)


def processes(jobs: int, threads: int, device: str = "auto") -> list[Worker]:
    """They share out the cores and the GPUs."""
    gpus, known = _gpus_for(device), hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0)) if known else []
    if not (share := len(cores) // jobs) >= threads and known:
        share = 0
        warnings.warn(f"{jobs * threads} threads will share {len(cores)} cores", stacklevel=1)
    return [
        Process(cores[n * share :][:share], gpus[n % len(gpus)] if gpus else None, threads)
        for n in range(jobs)
    ]


def device_of(spec: Any, overrides: Mapping[str, Any] | None) -> str:
    """The `train.device` of a spec. Without a GPU it makes no difference, and is not read."""
    if _gpus():
        with contextlib.suppress(lmloom.LmloomError):  # A worker will say what is wrong.
            found = lmloom.check(spec, overrides={**(overrides or {}), "train.steps": 1})
            return str(found["spec"]["train"]["device"])
    return "auto"


def _gpus_for(device: str) -> list[str]:
    """Those to share out. A worker that saw only its own would not find one that is named."""
    return _gpus() if device in ("auto", "cuda") else []


def _gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


class Process:
    """One of our own, which is replaced if it dies."""

    lasting = True

    def __init__(self, cores: Sequence[int], gpu: str | None, threads: int) -> None:
        self.cores, self.env = (
            cores,
            {**_ALLOCATOR, **_NO_LEAK_CHECK, "OMP_NUM_THREADS": str(threads)},
        )
        self.env |= {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        self._start()

    def _start(self) -> None:
        import loky

        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_settle_in, initargs=(self.cores, os.getpid()), env=self.env
        )

    def run(self, task: Task) -> Any:
        try:
            return self._executor.submit(task).result()
        except BrokenExecutor:
            self._start()
            raise lmloom.LmloomError(
                "its process died. If the memory ran out, try fewer --jobs."
            ) from None

    def stop(self) -> None:
        self._executor.shutdown(kill_workers=True)


def _settle_in(cores: Sequence[int], parent: int) -> None:
    """Ctrl-C is for the parent to handle. And an orphan would keep its run's folder locked."""

    def outlive_no_parent() -> None:
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if cores:
        os.sched_setaffinity(0, cores)
    threading.Thread(target=outlive_no_parent, daemon=True).start()


class Borrowed:
    """A place in an executor that the caller owns, and shuts down."""

    lasting = True

    def __init__(self, executor: Executor) -> None:
        self._executor, self._future = executor, Future[Any]()

    def run(self, task: Task) -> Any:
        self._future = self._executor.submit(task)
        return self._future.result()

    def stop(self) -> None:
        self._future.cancel()


class Slurm:
    """Each task is a job. sbatch takes its other options from variables such as SBATCH_ACCOUNT."""

    lasting = False

    def __init__(self, logs: Path, threads: int) -> None:
        try:
            import submitit
        except ModuleNotFoundError:
            raise lmloom.LmloomError("--executor slurm needs `pip install submitit`") from None
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise lmloom.LmloomError("--executor slurm needs sbatch and srun, which are not here")
        self._executor, self._stopped = submitit.SlurmExecutor(logs), threading.Event()
        self._job: Any = None
        self._executor.update_parameters(
            job_name="lmloom",
            cpus_per_task=threads,
            time=None,  # The partition's own limit, and not submitit's five minutes.
            setup=[f"export {name}={value}" for name, value in _ALLOCATOR.items()],
        )

    def run(self, task: Task) -> Any:
        from submitit.core.utils import FailedJobError

        try:
            job = self._job = self._executor.submit(task)
        except FailedJobError as error:
            raise lmloom.LmloomError(f"Slurm refused a job: {str(error).strip()}") from None
        # submitit would ask sacct, which not every cluster has, and complain on standard output.
        polls, gone = itertools.count(1), False
        while not _has_appeared(job.paths.result_pickle):
            if self._stopped.wait(_POLL):
                job.cancel(check=False)
                raise lmloom.LmloomError(f"job {job.job_id} was cancelled")
            if next(polls) % _POLLS_TO_ASK == 0:
                if gone:  # A shared disk has had its time to show the result.
                    raise lmloom.LmloomError(f"its job was ended. The log is {job.paths.stderr}.")
                gone = not _is_queued(job.job_id)
        self._job = None
        return job.result()

    def stop(self) -> None:
        self._stopped.set()
        if job := self._job:  # At once, as a second Ctrl-C would not wait for `run`.
            job.cancel(check=False)


def _has_appeared(path: Path) -> bool:
    """NFS remembers that a file is missing until its folder changes, if only to the same mode."""
    with contextlib.suppress(OSError):
        path.parent.chmod(path.parent.stat().st_mode)
    return path.exists()


def _is_queued(job: str) -> bool:
    """A controller that does not answer may still have it."""
    asked = subprocess.run(
        ["squeue", "--noheader", f"--jobs={job}"], capture_output=True, text=True
    )
    return bool(asked.stdout.strip()) if not asked.returncode else "Invalid job" not in asked.stderr
