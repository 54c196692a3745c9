"""The devices of this machine: which to use, its precision, its random numbers and its speed."""

import contextlib
import functools
import hashlib
import math
import os
import platform
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import torch
import torch.nn.functional as F
from torch import Tensor

from lmloom._errors import LmloomError

RNG_LOCK = threading.RLock()
"""Held while drawing from torch's generators, which all threads share."""

PROCESSOR = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}

_LONG_ENOUGH = 0.002  # seconds of one product
_LARGEST = 8192  # rows of a matrix


# Choosing a device


def pick_device(name: str | torch.device) -> torch.device:
    # A CUDA build may count GPUs that it cannot use, as when their driver is too old.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = {"cuda": gpus, "mps": torch.mps.device_count(), "cpu": 1}
    available = [kind for kind, count in present.items() if count]
    with contextlib.suppress(RuntimeError):  # torch's answer to a name that it does not know
        device = torch.device(available[0] if name == "auto" else name)
        if (device.index or 0) < present.get(device.type, 0):
            if device.type != "mps" or agrees_with_cpu(device):
                return device
            fault = "in a small test MPS disagrees with the CPU"
            if name != "auto":
                raise LmloomError(f'{fault}, so its results would be wrong. Use the device "cpu".')
            warnings.warn(f"{fault}, so the CPU is used", stacklevel=1)
            return torch.device("cpu")
    choices = ", ".join(f'"{choice}"' for choice in ["auto", *available])
    raise LmloomError(f'there is no device "{name}" on this machine. Use one of {choices}.')


@functools.cache
def agrees_with_cpu(device: torch.device) -> bool:
    """Whether the device gives the CPU's loss and gradients for a tiny language model."""
    try:
        pairs = zip(_probe(torch.device("cpu")), _probe(device), strict=True)
        return all(torch.allclose(ours, theirs, 1e-3, 1e-4) for ours, theirs in pairs)
    except (RuntimeError, TypeError):
        return False


def _probe(device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    with default_modes():
        ids = torch.randint(50, (3, 18), generator=generator).to(device)
        draws = (torch.randn(rows, 32, generator=generator) / 4 for rows in (50, 96))
        table, mix = (draw.to(device).requires_grad_() for draw in draws)
        x = F.layer_norm(F.embedding(ids[:, :-1], table), [32])
        q, k, v = F.linear(x, mix).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        logits = F.linear(F.gelu(x + attended.flatten(2)), table)
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        gradients = torch.autograd.grad(loss, [table, mix])
        return [tensor.detach().cpu() for tensor in (loss, *gradients)]


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make a GPU the current one, as Triton's kernels and a bare "cuda" go to that."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def synchronize(device: torch.device) -> None:
    """Wait for the work that has been queued on the device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def to_lists(*vectors: Tensor) -> list[list[Any]]:
    """The vectors as lists. From a GPU they come as one block, so that the host waits once."""
    if vectors[0].is_cpu or not len(vectors[0]):
        return [vector.tolist() for vector in vectors]
    dense = (vector.clone(memory_format=torch.contiguous_format) for vector in vectors)
    block = torch.cat([vector.view(torch.uint8) for vector in dense]).cpu()
    pieces = zip(block.split([vector.nbytes for vector in vectors]), vectors, strict=True)
    return [piece.clone().view(vector.dtype).tolist() for piece, vector in pieces]


# Precision


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(PROCESSOR.get("avx512_bf16"))


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Gradients on and autocast off, whatever blocks the caller is in."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def is_mixed(device: torch.device, precision: str) -> bool:
    """Whether training uses bfloat16. On a CPU that is left to the spec or to its plan."""
    native = device.type == "cuda" and has_bfloat16(device)
    return native if precision == "auto" else precision == "bfloat16"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=is_mixed(device, precision))


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Keep cuDNN from rounding to TF32, which moves a recurrent model's scores by 1e-4."""
    with contextlib.ExitStack() as stack:
        if torch.cuda.is_initialized():
            cudnn: Any = torch.backends.cudnn
            for operator in (cudnn.conv, cudnn.rnn):
                stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
            # The compiler reads this older flag, which raises once a user has set the newer.
            with contextlib.suppress(RuntimeError):
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


# Random numbers


def _rng_lock() -> contextlib.AbstractContextManager[Any]:
    """`RNG_LOCK`, except in a backward pass, whose caller holds it in another thread."""
    in_backward = torch._C._current_graph_task_id() != -1
    return contextlib.nullcontext() if in_backward else RNG_LOCK


def random_state(device: torch.device) -> dict[str, Tensor]:
    with _rng_lock():
        state = {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    with _rng_lock():
        torch.set_rng_state(state["cpu"])
        if device.type != "cpu" and device.type in state:
            torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch for the length of the block, then give the caller its own generators back."""
    outer = random_state(device)
    fresh = {kind: torch.Generator(kind).manual_seed(seed).get_state() for kind in outer}
    set_random_state(fresh, device)
    try:
        yield
    finally:
        set_random_state(outer, device)


# Speed


def cache_folder() -> Path:
    """Where lmloom keeps what it can make again, such as tokens and this machine's speed."""
    return Path(os.environ.get("LMLOOM_CACHE") or platformdirs.user_cache_dir("lmloom"))


def matrix_rate(device: torch.device, *, bfloat16: bool) -> float:
    """The FLOPs a second of a large matrix product. It is measured once, and then cached."""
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
    """Measure the FLOPs a second. On a GPU the matrices grow until the wait is a small part."""
    size = 1024
    while (seconds := _product_seconds(size, device, bfloat16)) < _LONG_ENOUGH:
        if device.type == "cpu" or size == _LARGEST:
            break
        size *= 2
    return 2 * size**3 / seconds


def _product_seconds(size: int, device: torch.device, bfloat16: bool) -> float:
    """The seconds of the fastest of some matrix products."""
    times: list[float] = []
    x = torch.ones(size, size, device=device, dtype=torch.bfloat16 if bfloat16 else torch.float32)
    while len(times) < 2 or (sum(times) < 0.3 and len(times) < 30):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times)
