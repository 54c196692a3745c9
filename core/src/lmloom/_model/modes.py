"""Training and evaluation mode, switched through `train`, which a module may override."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

from torch import nn

Modes = Mapping[nn.Module, bool]

_SWITCHING = threading.RLock()
_SAVED: dict[nn.Module, list[Modes]] = {}


def modes_of(model: nn.Module) -> Modes:
    """Generation asks for every token, and `model.modules()` takes several times as long."""
    modes, queue = {}, [model]
    for module in queue:
        if module not in modes:
            modes[module] = module.training
            queue += [child for child in module._modules.values() if child is not None]
    return modes


def set_modes(modes: Modes) -> None:
    for module, training in modes.items():  # Parents come before their children.
        if module.training != training:
            module.train(training)


@contextlib.contextmanager
def restoring_modes(model: nn.Module) -> Iterator[Modes]:
    try:
        yield (modes := modes_of(model))
    finally:
        set_modes(modes)


@contextlib.contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Threads share a stack of saved modes, so the last to leave restores what the first found."""
    with _SWITCHING:
        if any((modes := modes_of(model)).values()):
            model.eval()
        _SAVED.setdefault(model, []).append(modes)
    try:
        yield
    finally:
        with _SWITCHING:
            modes = _SAVED[model].pop()
            if not _SAVED[model]:
                del _SAVED[model]
            set_modes(modes)
