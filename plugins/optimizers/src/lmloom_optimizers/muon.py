"""Muon: momentum, with each matrix's update replaced by the nearest orthogonal matrix."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_optimizers.eager import EagerOptimizer, eager
from lmloom_optimizers.rows import RowAdam

_A, _B, _C = 3.4445, -4.7750, 2.0315
_STEPS_AT_ONCE = 4  # Each one multiplies the rounding error of the Gram matrix by 12.


@attrs.frozen
class Muon(lmloom.Optimizer):
    """Muon for the hidden matrices, and AdamW for the embedding, the output and the vectors.

    AdamW's rates are multiples of `lr`, so one number scales the whole optimizer.
    """

    takes_sparse = True

    lr: float = lmloom.option(0.03, "The rate of the hidden matrices.", above=0)
    embedding_scale: float = lmloom.option(1.0, "The embedding's rate over lr.", above=0)
    output_scale: float = lmloom.option(0.2, "That of the output matrix and vectors.", above=0)
    table_scale: float = lmloom.option(3.0, "That of sparse tables, such as of n-grams.", above=0)
    momentum: float = lmloom.option(0.9, "Nesterov momentum.", at_least=0, below=1)
    betas: tuple[float, float] = lmloom.option(
        (0.8, 0.95),
        "AdamW's. Rare words need a second beta near 1, or it forgets them between uses.",
        at_least=0,
        below=1,
    )
    weight_decay: float = lmloom.option(
        0.0, "Shrinks matrices by their rate times this.", at_least=0
    )
    iterations: int = lmloom.option(
        4, "Newton-Schulz steps in each update.", at_least=1, at_most=1000
    )

    def build(self, weights: Sequence[lmloom.Weight]) -> Sequence[torch.optim.Optimizer]:
        def group(role: str, **settings: float) -> dict[str, object]:
            own = [w.parameter for w in weights if w.role == role and not w.sparse]
            return {"params": own, **settings}

        hidden = group("hidden", lr=self.lr, momentum=self.momentum, iterations=self.iterations)
        others = [
            group("embedding", lr=self.lr * self.embedding_scale),
            group("output", lr=self.lr * self.output_scale),
            group("vector", lr=self.lr * self.output_scale, weight_decay=0.0),
        ]
        decay = {"weight_decay": self.weight_decay}
        tables = [weight.parameter for weight in weights if weight.sparse]
        by_row = {"lr": self.lr * self.table_scale, "beta": self.betas[1]}
        return [
            OrthogonalMomentum([hidden], decay),
            eager(torch.optim.AdamW)(others, betas=self.betas, eps=1e-10, fused=True, **decay),
            *([RowAdam(tables, by_row)] if tables else []),
        ]


class OrthogonalMomentum(EagerOptimizer):
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = collections.defaultdict(list)  # Matrices of one shape go as one batch.
            for p in group["params"]:
                if p.grad is not None:
                    by_shape[len(p), p.numel() // len(p)].append(p)
            for alike in by_shape.values():
                mesh = getattr(alike[0], "device_mesh", None)  # If sharded, one for each process.
                size = len(alike) if mesh is None else mesh.size()
                for start in range(0, len(alike), size):
                    self._update(alike[start : start + size], group)

    def _update(self, parameters: Sequence[Tensor], group: Mapping[str, Any]) -> None:
        directions = torch.stack([self._direction(p, group["momentum"]) for p in parameters])
        method = _orthogonalise_shards if hasattr(directions, "device_mesh") else orthogonalise
        updates, (rows, columns) = method(directions, group["iterations"]), directions.shape[1:]
        for index, p in enumerate(parameters):
            if group["weight_decay"]:
                p.mul_(1 - group["lr"] * group["weight_decay"])
            p.sub_(updates[index].reshape_as(p), alpha=group["lr"] * max(rows / columns, 1) ** 0.5)

    def _direction(self, parameter: Tensor, momentum: float) -> Tensor:
        gradient, state = parameter.grad, self.state[parameter]
        assert gradient is not None
        if not state:
            state["velocity"] = torch.zeros_like(parameter)
        return gradient.lerp(state["velocity"].lerp_(gradient, 1 - momentum), momentum).flatten(1)


def orthogonalise(matrices: Tensor, iterations: int) -> Tensor:
    """Bring the singular values of each of [batch, rows, columns] near 1, and keep its vectors.

    Each Newton-Schulz step applies a s + b s^3 + c s^5 to them, with Keller Jordan's coefficients.
    Half precision is enough for that, but it is faster only on a GPU.
    """
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] >= 8:
        x = x.bfloat16()
    short, long = sorted(x.shape[1:])
    at_once = _STEPS_AT_ONCE if long >= 2 * short and x.itemsize > 2 else 1
    for done in range(0, iterations, at_once):
        steps = min(at_once, iterations - done)
        if x.shape[1] == short:
            x = _left_factor(x @ x.mT, steps) @ x
        else:
            x = x @ _left_factor(x.mT @ x, steps).mT
    return x


def _orthogonalise_shards(matrices: Any, iterations: int) -> Tensor:
    """Each process trades its rows of all the matrices for the whole of some, and back."""
    from torch.distributed.tensor import Shard

    traded = matrices.redistribute(placements=[Shard(0)])
    own = traded.to_local()
    own.copy_(orthogonalise(own, iterations))
    updates: Tensor = traded.redistribute(placements=matrices.placements)
    return updates


def _left_factor(gram: Tensor, steps: int) -> Tensor:
    """What so many steps multiply x by, from x x^T alone, which for a wide x is far smaller."""
    factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    return factor if steps == 1 else _left_factor(factor @ gram @ factor, steps - 1) @ factor
