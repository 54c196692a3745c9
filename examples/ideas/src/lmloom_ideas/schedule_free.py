from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import lmloom


@attrs.frozen
class ScheduleFree(lmloom.Optimizer):
    """AdamW with an average in place of a schedule and of momentum.

    After Defazio et al. 2024, "The Road Less Scheduled". The point z takes the steps, x is their
    average and the model that is kept, and the gradient is taken at y, between the two.
    """

    scheduled = False

    lr: float = lmloom.option(0.01, "The learning rate.", above=0)
    warmup: int = lmloom.option(20, "Steps over which the rate rises.", at_least=1)
    beta1: float = lmloom.option(0.9, "How near y lies to x.", at_least=0, at_most=1)
    beta2: float = lmloom.option(0.99, "Memory of the squared gradient.", at_least=0, below=1)
    weight_decay: float = lmloom.option(0.0, "Decoupled, and taken at y.", at_least=0)

    def build(self, weights: Sequence[lmloom.Weight]) -> torch.optim.Optimizer:
        return Averager([weight.parameter for weight in weights], attrs.asdict(self))

    def kept_weights(self, optimizers: Sequence[torch.optim.Optimizer]) -> dict[Tensor, Tensor]:
        return {y: state["x"] for y, state in optimizers[0].state.items()}


class Averager(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for y in (y for y in group["params"] if y.grad is not None):
            if not (state := self.state[y]):
                state.update(x=y.clone(), z=y.clone(), v=torch.zeros_like(y), steps=0, mass=0.0)
            state["steps"] += 1
            rate = group["lr"] * min(1, state["steps"] / group["warmup"])
            state["mass"] += rate**2
            x, z, v = state["x"], state["z"], state["v"]
            v.lerp_(y.grad.square(), 1 - group["beta2"])
            scale = (v / (1 - group["beta2"] ** state["steps"])).sqrt() + 1e-8
            z -= rate * (y.grad / scale + group["weight_decay"] * y)
            x.lerp_(z, rate**2 / state["mass"])
            y.copy_(z.lerp(x, group["beta1"]))
