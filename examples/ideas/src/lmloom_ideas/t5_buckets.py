import math

import attrs
from lmloom_transformer import Heads, Positions
from torch import Tensor, nn

import lmloom


@attrs.frozen
class T5Buckets(Positions):
    """A learned bias for each head and range of distances, in all layers (Raffel et al., 2020)."""

    def build(self, blueprint: lmloom.Blueprint, heads: Heads) -> nn.Module:
        return blueprint.shared("t5-buckets", lambda: Buckets(heads))


class Buckets(nn.Module):
    def __init__(self, heads: Heads) -> None:
        super().__init__()
        self.table = nn.Embedding(32, heads.count)
        self.exact = 16 if heads.direction == "causal" else 8  # Half of one side's buckets.

    def score_bias(self, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        n, distance = self.exact, (q_idx - kv_idx).abs()
        far = n + ((distance.clamp(min=n) / n).log() / math.log(128 / n) * n).long()
        bucket = distance.minimum(far.clamp(max=2 * n - 1)) + (32 - 2 * n) * (kv_idx > q_idx)
        return nn.functional.embedding(bucket[:, 0], self.table.weight).movedim(-1, 1)
