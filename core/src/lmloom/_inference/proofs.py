"""Which fast paths a model has passed or failed. That is remembered until the model changes."""

import collections
import weakref
from collections.abc import Hashable, Iterable
from typing import Literal

import attrs
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lmloom._model.modes import modes_of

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
    last, modules = _known.get(model, Proofs()), modes_of(model)
    if _are_watched(modules):
        return Proofs(stepping=last.stepping)
    if (version := _version(modules)) != last.version:
        last = _known[model] = Proofs(version)
    return last


def is_watched(model: nn.Module) -> bool:
    return _are_watched(modes_of(model))


def _are_watched(modules: Iterable[nn.Module]) -> bool:
    """Hooks and a count of FLOPs must see every pass and no other. Autocast may end at any step."""
    module = nn.modules.module
    hooks = [module._global_forward_hooks, module._global_forward_pre_hooks]
    hooks += (each._forward_hooks or each._forward_pre_hooks for each in modules)
    mixed = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return any(hooks) or mixed or is_in_torch_dispatch_mode()


@torch.no_grad()
def _version(modules: Iterable[nn.Module]) -> Hashable:
    """It changes with any module, attribute or weight. A weight of zeros may have hidden a fault.

    torch does not count a write to `weight.data`, so each weight's first value is read too.
    """
    marks: list[object] = []
    firsts = collections.defaultdict[torch.device, list[torch.Tensor]](list)
    for module in modules:
        marks += type(module), *map(id, vars(module).values()), *map(id, module._buffers.values())
        for weight in module._parameters.values():
            if type(weight) is nn.Parameter and weight.layout is torch.strided and weight.numel():
                marks.append(weight.is_inference() or weight._version)
                firsts[weight.device].append(weight.as_strided((1,), (1,)))
    values = (torch.cat(each).tolist() for each in firsts.values())
    return hash((*marks, *firsts, *map(tuple, values)))
