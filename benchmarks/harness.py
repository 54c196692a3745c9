"""What the benchmarks share: the machine's description, and a whole lmloom process, measured."""

import json
import os
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple


class Run(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int
    history: Sequence[Any] = ()

    @property
    def summary(self) -> Any:
        return json.loads(self.output)


def machine(gpu: bool = False) -> str:
    if gpu:
        import torch

        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {os.cpu_count()} cores, torch {version('torch')}"


def process(*arguments: object, python: str = sys.executable, **variables: str) -> Run:
    """A new interpreter, from its start to its end."""
    command = [python, *map(str, arguments)]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables)
    assert child.stdout
    output = child.stdout.read().decode()
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(f"this failed: {shlex.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(output, time.perf_counter() - start, peak)


def rounds(count: int, *jobs: Callable[[], object]) -> list[tuple[float, ...]]:
    """The seconds of each job in each round. They take turns, so that a slow spell falls on all."""
    times = [[timeit.timeit(job, number=1) for job in jobs] for _ in range(count)]
    return list(zip(*times, strict=True))


def medians(count: int, *jobs: Callable[[], object]) -> list[float]:
    return [statistics.median(times) for times in rounds(count, *jobs)]


def ratio(peer: Sequence[float], ours: Sequence[float]) -> str:
    """Of the seconds in each round: the median, the least and the most."""
    ratios = sorted(theirs / own for theirs, own in zip(peer, ours, strict=True))
    return f"{statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def train(*arguments: object, measured_with: Sequence[str] = ()) -> Run:
    """`lmloom train` with a cold cache, on the CPU unless told otherwise.

    Given flags of `eval`, the output is that command's, which is not timed.
    """
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--json", "--set=train.device=cpu", f"--out={scratch}/run"]
        run = process("-m", "lmloom", "train", *options, *arguments, LMLOOM_CACHE=scratch)
        if measured_with:
            figures = process("-m", "lmloom", "eval", f"{scratch}/run", "--json", *measured_with)
            run = run._replace(output=figures.output)
        rows = Path(scratch, "run/metrics.jsonl").read_text().splitlines()
        return run._replace(history=[json.loads(row) for row in rows])
