"""Where each of our weights lies among a family's tensors."""

import collections
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lmloom_huggingface.families import Family

POSITIONS = "encoder.positions.table.weight"


class Place(NamedTuple):
    """The names of one tensor. Where several weights are stacked in it, ours is number `part`."""

    names: list[str]
    part: int = 0
    parts: int = 1
    transposed: bool = False
    skipped: int = 0  # rows before ours

    def extract(self, tensor: Tensor) -> Tensor:
        stack = tensor.t() if self.transposed else tensor
        return stack.tensor_split(self.parts)[self.part][self.skipped :]


def place_of(family: Family, name: str, first_position: int = 0) -> Place | None:
    module, _, leaf = name.rpartition(".")
    if inside := re.fullmatch(r"encoder\.layers\.(\d+)\.(.*)", module):
        if not (theirs := family.layer.get(inside[2])):
            return None
        stacked = [ours for ours in family.layer if family.layer[ours] == theirs]
        names = [f"{family.prefix}{family.layers}.{inside[1]}.{theirs}.{leaf}"]
        return Place(names, stacked.index(inside[2]), len(stacked), family.transposed)
    if module in family.trunk:
        skipped = first_position if name == POSITIONS else 0
        return Place([f"{family.prefix}{family.trunk[module]}.{leaf}"], skipped=skipped)
    if name in family.head:
        return Place(family.head[name].split())
    return Place([f"{family.head[module]}.{leaf}"]) if module in family.head else None


def their_tensors(
    family: Family, weights: Mapping[str, Tensor], first_position: int
) -> dict[str, Tensor]:
    """The inverse of `Place.extract`, for all of a model's weights."""
    stacks: dict[str, dict[int, Tensor]] = collections.defaultdict(dict)
    transposed = {}
    for name, weight in weights.items():
        place = place_of(family, name, first_position)
        assert place  # The export has been checked.
        for theirs in place.names:
            padded = F.pad(weight, (0, 0, place.skipped, 0)) if place.skipped else weight
            stacks[theirs][place.part], transposed[theirs] = padded, place.transposed
    joined = {name: torch.cat([each[i] for i in sorted(each)]) for name, each in stacks.items()}
    return {name: (t.t() if transposed[name] else t).contiguous() for name, t in joined.items()}
