"""AdamW."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch.optim.adamw import adamw

import lmloom
from lmloom_optimizers.eager import EagerOptimizer


@attrs.frozen
class AdamW(lmloom.Optimizer):
    """Adam with decoupled weight decay, which spares biases and the gains of norms."""

    lr: float = lmloom.option(3e-3, "The learning rate.", above=0)
    betas: tuple[float, float] = lmloom.option(
        (0.9, 0.99), "How slowly the mean and the square of the gradient move.", at_least=0, below=1
    )
    eps: float = lmloom.option(1e-8, "Keeps the divisor from zero.", above=0)
    weight_decay: float = lmloom.option(0.1, "Shrinks matrices by lr times this.", at_least=0)

    def build(self, weights: Sequence[lmloom.Weight]) -> Sequence[torch.optim.Optimizer]:
        matrices = [weight.parameter for weight in weights if weight.role != "vector"]
        vectors = [weight.parameter for weight in weights if weight.role == "vector"]
        groups: list[dict[str, Any]] = [
            {"params": matrices},
            {"params": vectors, "weight_decay": 0.0},
        ]
        return [FusedAdamW(groups, attrs.asdict(self))]


class FusedAdamW(EagerOptimizer):
    """torch's own fused kernel. Each group has `lr`, `betas`, `eps` and `weight_decay`."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            for p in parameters:
                self.state[p] = self.state[p] or {
                    "step": p.new_zeros((), dtype=torch.float32),
                    "mean": torch.zeros_like(p),
                    "square": torch.zeros_like(p),
                }
            states = [self.state[p] for p in parameters]
            adamw(
                parameters,
                [p.grad for p in parameters],
                [state["mean"] for state in states],
                [state["square"] for state in states],
                [],
                [state["step"] for state in states],
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # On loading, torch moves the step counts to the device only in groups that say "fused".
        super().add_param_group({**param_group, "fused": True})
