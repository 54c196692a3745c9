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
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple


class Run(NamedTuple):
    output: str
    seconds: float
    peak_bytes: int

    @property
    def summary(self) -> Any:
        return json.loads(self.output)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {os.cpu_count()} cores, torch {version('torch')}"


def process(*arguments: object, **variables: str) -> Run:
    """A new interpreter, from its start to its end."""
    command = [sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables)
    assert child.stdout
    output = child.stdout.read().decode()
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(f"this failed: {shlex.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(output, time.perf_counter() - start, peak)


def medians(rounds: int, *jobs: Callable[[], object]) -> list[float]:
    """The seconds of each job. They take turns, so that a slow spell falls on all."""
    times = [[timeit.timeit(job, number=1) for job in jobs] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def train(*arguments: object) -> Run:
    """`lmloom train` on the CPU, with a cold cache."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--json", "--set=train.device=cpu", f"--out={scratch}/run"]
        return process("-m", "lmloom", "train", *arguments, *options, LMLOOM_CACHE=scratch)
