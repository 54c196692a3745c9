"""Adam for a large table, of which each step reads few rows."""

import torch

from lmloom_optimizers.eager import EagerOptimizer


class RowAdam(EagerOptimizer):
    """No momentum, and one second moment for each row, which ages only when the row is read.

    So a row without a gradient costs nothing, and a dense gradient gives the same as a sparse one.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in (p for p in group["params"] if p.grad is not None):
                state, gradient = self.state[table], table.grad
                if not state:
                    state |= {key: torch.zeros_like(table[:, :1]) for key in ("square", "mass")}
                if gradient.is_sparse:
                    rows, gradient = gradient.coalesce().indices()[0], gradient.coalesce().values()
                else:
                    rows = slice(None)
                square = gradient.square().mean(1, keepdim=True)
                share = (square > 0) * (1 - group["beta"])
                square = state["square"][rows].lerp(square, share)
                mass = state["mass"][rows].lerp(torch.ones_like(share), share)
                state["square"][rows], state["mass"][rows] = square, mass
                scale = (mass / square.clamp(min=1e-20)).sqrt()
                table[rows] -= gradient * (group["lr"] * scale)
