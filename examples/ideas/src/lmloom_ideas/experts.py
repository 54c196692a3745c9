import attrs
import torch
from torch import Tensor, nn

import lmloom


@attrs.frozen
class Experts(lmloom.Part):
    """A router sends each token to a few small networks, and weighs what they return.

    After Fedus et al. 2022, "Switch Transformers", with no limit on an expert's load. The penalty
    is the number of experts times the sum, over them, of share of visits times mean probability.
    """

    kind = "feed_forward"

    experts: int = lmloom.option(4, "Networks in each layer.", at_least=1)
    active: int = lmloom.option(2, "How many of them a token visits.", at_least=1)
    expansion: int = lmloom.option(2, "An expert's inner size, in widths.", at_least=1)
    balance: float = lmloom.option(0.01, "Weight of the penalty on uneven loads.", at_least=0)

    def __attrs_post_init__(self) -> None:
        if self.active > self.experts:
            raise ValueError(f"active = {self.active} is more than experts = {self.experts}")

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Routed(self, blueprint.width)


class Routed(nn.Module):
    def __init__(self, options: Experts, width: int) -> None:
        super().__init__()
        self.options = options
        inner = options.expansion * width
        self.router = nn.Linear(width, options.experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
            for _ in range(options.experts)
        )

    def forward(self, x: Tensor, layout: lmloom.Layout) -> Tensor:
        probs = self.router(x).softmax(-1)
        gates, chosen = probs.topk(self.options.active)
        if self.training:
            penalty = imbalance(layout.pick(probs), layout.pick(chosen))
            lmloom.report("balance", penalty, weight=self.options.balance)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            row, time, rank = torch.where(chosen == number)
            mixed[row, time] += gates[row, time, rank, None] * expert(x[row, time])
        return mixed


def imbalance(probs: Tensor, chosen: Tensor) -> Tensor:
    """1 when the load is even, and the number of experts when one takes it all."""
    experts = probs.size(-1)
    shares = chosen.flatten().bincount(minlength=experts) / chosen.numel()
    return experts * (shares * probs).sum(-1).mean()
