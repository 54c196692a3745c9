"""Where each of our weights lies among a family's tensors."""

import collections
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import lmloom
from lmloom_huggingface.configs import Architecture
from lmloom_huggingface.options import HEADS, KV_HEADS, by_layer, explicit

TABLE = "encoder.positions.table.weight"


class Place(NamedTuple):
    """The names of one tensor. Where several weights are stacked in it, ours is number `part`."""

    names: list[str]
    part: int = 0
    shares: tuple[int, ...] = (1,)  # of the rows, for each weight in the stack
    groups: int = 1  # of rows, each a stack of its own
    transposed: bool = False
    skipped: int = 0  # rows before ours

    def extract(self, tensor: Tensor) -> Tensor:
        stack = tensor.t() if self.transposed else tensor
        unit, rest = divmod(len(stack), self.groups * sum(self.shares))
        if rest:
            raise lmloom.LmloomError(f"its tensor {self.names[0]} does not fit its heads")
        parts = torch.split(
            stack.unflatten(0, (self.groups, -1)), [unit * n for n in self.shares], 1
        )
        return parts[self.part].flatten(0, 1)[self.skipped :]

    def stack(self, weights: Mapping[int, Tensor]) -> Tensor:
        """The inverse of `extract`, for all the parts."""
        parts = [weights[part].unflatten(0, (self.groups, -1)) for part in sorted(weights)]
        stack = torch.cat(parts, 1).flatten(0, 1)
        stack = F.pad(stack, (0, 0, self.skipped, 0)) if self.skipped else stack
        return (stack.t() if self.transposed else stack).contiguous()


class Places:
    def __init__(self, architecture: Architecture, config: Mapping[str, Any]) -> None:
        self._family, self._head = architecture.family, architecture.head.names
        self._layers = [explicit(each) for each in by_layer(architecture.options_of(config))]
        self._first_position = architecture.first_position(config)

    def __getitem__(self, name: str) -> Place:
        family, (module, _, leaf) = self._family, name.rpartition(".")
        inside = re.fullmatch(r"encoder\.layers\.(\d+)\.(.*)", module)
        if inside and inside[2] in family.layer:
            return self._in_layer(int(inside[1]), inside[2], leaf)
        if module in family.trunk:
            skipped = self._first_position if name == TABLE else 0
            return Place([f"{family.prefix}{family.trunk[module]}.{leaf}"], skipped=skipped)
        if name in self._head:
            return Place(self._head[name].split())
        if module in self._head:
            return Place([f"{self._head[module]}.{leaf}"])
        raise lmloom.LmloomError(f"the family {family.model_type} has no name for {name}")

    def _in_layer(self, number: int, module: str, leaf: str) -> Place:
        family, layer = self._family, self._layers[number]
        theirs = family.layer[module]
        stacked = [ours for ours in family.layer if family.layer[ours] == theirs]
        names = [f"{family.prefix}{family.layers}.{number}.{theirs}.{leaf}"]
        place = Place(names, stacked.index(module), (1,) * len(stacked), 1, family.transposed)
        if "attention.query" not in stacked or not stacked[1:]:
            return place
        queries = layer[HEADS] // layer[KV_HEADS]
        shares = tuple(queries if ours == "attention.query" else 1 for ours in stacked)
        return place._replace(shares=shares, groups=layer[KV_HEADS] if family.interleaved else 1)

    def their_tensors(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stacks: dict[str, dict[int, Tensor]] = collections.defaultdict(dict)
        places = {}
        for name, weight in weights.items():
            for theirs in (place := self[name]).names:
                stacks[theirs][place.part], places[theirs] = weight, place
        return {name: places[name].stack(parts) for name, parts in stacks.items()}
