"""Which fast paths a model has passed or failed. That is remembered until the model changes."""

import collections
import weakref
from collections.abc import Hashable
from typing import Literal

import attrs
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lmloom._model.modes import modes_of
from lmloom._model.probing import is_dense

Stepping = Literal["capacity", "state", "none"]
"""Which rows can share a step: any, those at one position, or none, as each needs a whole pass."""


@attrs.define
class Proofs:
    """`replays` has a verdict for each shape of step that has been recorded."""

    version: Hashable = None
    stepping: Stepping | None = None
    replays: dict[Hashable, bool] = attrs.Factory(dict)


_known: weakref.WeakKeyDictionary[nn.Module, Proofs] = weakref.WeakKeyDictionary()


def proofs_of(model: nn.Module) -> Proofs:
    """Nothing is proven on a model that is watched, so its last way of stepping stands."""
    last = _known.get(model, Proofs())
    if is_watched(model):
        return Proofs(stepping=last.stepping)
    if (version := _version(model)) != last.version:
        last = _known[model] = Proofs(version)
    return last


def is_watched(model: nn.Module) -> bool:
    """Hooks and a count of FLOPs must see every pass and no other. Autocast may end at any step."""
    module = nn.modules.module
    hooks = [module._global_forward_hooks, module._global_forward_pre_hooks]
    hooks += (each._forward_hooks or each._forward_pre_hooks for each in modes_of(model))
    mixed = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return any(hooks) or mixed or is_in_torch_dispatch_mode()


@torch.no_grad()
def _version(model: nn.Module) -> Hashable:
    """It changes with any module, attribute or weight. A weight of zeros may have hidden a fault.

    torch does not count a write to `weight.data`, so each weight's first value is read too.
    """
    marks: list[object] = []
    firsts = collections.defaultdict[torch.device, list[torch.Tensor]](list)
    for module in modes_of(model):
        marks += type(module), *map(id, vars(module).values()), *map(id, module._buffers.values())
        for weight in module._parameters.values():
            if weight is not None and is_dense(weight):
                marks += weight.data_ptr(), weight.is_inference() or weight._version
                firsts[weight.device].append(weight.as_strided((1,), (1,)))
    values = (torch.cat(each).cpu().double().numpy().tobytes() for each in firsts.values())
    return hash((*marks, *values))
