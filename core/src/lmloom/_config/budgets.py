"""A budget as a preset gets it, with what this machine can do."""

import math

import attrs
import torch

from lmloom._interfaces.preset import Budget
from lmloom._runtime.devices import has_bfloat16, matrix_rate


def on_machine(budget: Budget, device: torch.device, processes: int) -> Budget:
    """The rate is rounded to a power of two, so that like machines plan alike."""
    if not budget.seconds:
        return attrs.evolve(budget, device=device.type)
    bfloat16 = has_bfloat16(device)
    rate = matrix_rate(device, bfloat16=bfloat16 and device.type != "cpu") * processes
    coarse = 2.0 ** round(math.log2(rate))
    return attrs.evolve(
        budget, device=device.type, rate=coarse, bfloat16=bfloat16, processes=processes
    )
