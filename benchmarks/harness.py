"""What the benchmarks share: the machine's description, and a whole lmloom process, measured."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple


class Run(NamedTuple):
    summary: dict[str, Any]
    seconds: float
    peak_bytes: int


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {os.cpu_count()} cores, torch {version('torch')}"


def train(*arguments: object) -> Run:
    """`lmloom train` on the CPU, from the start of the process to its end, with a cold cache."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "lmloom", "train", *map(str, arguments), "--json"]
        command += ["--set=train.device=cpu", f"--out={scratch}/run"]
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, env=os.environ | {"LMLOOM_CACHE": scratch}
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit("lmloom train failed")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Run(json.loads(process.communicate()[0]), seconds, peak)
