import torch
from torch import nn

from lmloom._model.snapshot import Snapshot


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2), persistent=False)
        self.register_buffer("last", torch.zeros(2))
        self.calls, self.seen = 0, {"inputs": [torch.ones(1)]}

    def forward(self, x):
        self.mean += x
        self.last, self.calls, self.new = x, self.calls + 1, True
        self.seen["inputs"][0] *= 3
        self.seen["inputs"].append(x)


def test_a_snapshot_undoes_what_a_pass_leaves_behind():
    inner = Restless()
    mean, snapshot = inner.mean, Snapshot(nn.Sequential(inner))
    for _ in range(2):
        inner(torch.ones(2))
        snapshot.restore()
        assert inner.mean is mean
        assert (mean.tolist(), inner.last.tolist(), inner.calls) == ([0, 0], [0, 0], 0)
        assert inner.seen == {"inputs": [torch.ones(1)]}
        assert not hasattr(inner, "new")
