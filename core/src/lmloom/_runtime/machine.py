"""How fast this machine is. It is measured once, and remembered in the cache."""

import contextlib
import hashlib
import math
import os
import platform
import time
from pathlib import Path

import filelock
import platformdirs
import torch

PROCESSOR = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}

_LONG_ENOUGH = 0.002  # seconds of one product
_LARGEST = 8192  # rows of a matrix


def cache_folder() -> Path:
    return Path(os.environ.get("LMLOOM_CACHE") or platformdirs.user_cache_dir("lmloom"))


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Where it is emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(PROCESSOR.get("avx512_bf16"))


def matrix_rate(device: torch.device, *, bfloat16: bool) -> float:
    """The FLOPs a second of a large matrix product."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else dict(PROCESSOR)
    identity = [platform.machine(), device.type, name, torch.get_num_threads(), bfloat16]
    path = cache_folder() / "rates" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):  # The processes of a run must agree.
            with contextlib.suppress(FileNotFoundError, ValueError):
                if 0 < (rate := float(path.read_text())) < math.inf:
                    return rate
            path.write_text(str(rate := _measured(device, bfloat16)))
            return rate
    except OSError:
        return _measured(device, bfloat16)


def _measured(device: torch.device, bfloat16: bool) -> float:
    """On a GPU the matrices grow until the wait for the result is a small part of the time."""
    size = 1024
    while (seconds := _product_seconds(size, device, bfloat16)) < _LONG_ENOUGH:
        if device.type == "cpu" or size == _LARGEST:
            break
        size *= 2
    return 2 * size**3 / seconds


def _product_seconds(size: int, device: torch.device, bfloat16: bool) -> float:
    """The best of some tries, as nothing but the machine's limit makes one fast."""
    times: list[float] = []
    x = torch.ones(size, size, device=device, dtype=torch.bfloat16 if bfloat16 else torch.float32)
    while len(times) < 2 or (sum(times) < 0.3 and len(times) < 30):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times)
