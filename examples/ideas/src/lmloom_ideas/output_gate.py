import attrs
from lmloom_transformer import AttentionMod, Heads
from torch import Tensor, nn

import lmloom


@attrs.frozen
class OutputGate(AttentionMod):
    """A sigmoid of attention's input scales each head's output (Qiu et al., 2025)."""

    def build(self, blueprint: lmloom.Blueprint, heads: Heads) -> nn.Module:
        return Gate(blueprint.width, heads.count)


class Gate(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, heads, bias=False)

    def output_mod(self, heads: Tensor, x: Tensor, layout: lmloom.Layout) -> Tensor:
        gates: Tensor = self.linear(x).sigmoid()
        return heads * gates[..., None]
