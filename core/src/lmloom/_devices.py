"""Where to compute, in what precision, and with which random numbers."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from lmloom._errors import LmloomError


def pick_device(name: str | torch.device) -> torch.device:
    present = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    available = [kind for kind, count in present.items() if count]
    with contextlib.suppress(RuntimeError):  # torch's answer to a name that it does not know
        device = torch.device(available[0] if name == "auto" else name)
        if (device.index or 0) < present.get(device.type, 0):
            return device
    choices = ", ".join(f'"{choice}"' for choice in ["auto", *available])
    raise LmloomError(f'there is no device "{name}" on this machine. Use one of {choices}.')


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Before Ampere a GPU only emulates bfloat16, and on a CPU small models lose by it."""
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    mixed = native if precision == "auto" else precision == "bfloat16"
    return torch.autocast(device.type, torch.bfloat16, enabled=mixed)


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """By default cuDNN rounds to TF32, which moves a recurrent model's scores by 1e-4."""
    allowed = torch.cuda.is_initialized() and torch.backends.cudnn.allow_tf32
    if allowed:
        torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        if allowed:
            torch.backends.cudnn.allow_tf32 = True


def random_state(device: torch.device) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch for the length of the block, then give the caller its own generators back."""
    outer = random_state(device)
    generators = {kind: torch.Generator(kind).manual_seed(seed) for kind in outer}
    set_random_state({kind: each.get_state() for kind, each in generators.items()}, device)
    try:
        yield
    finally:
        set_random_state(outer, device)
