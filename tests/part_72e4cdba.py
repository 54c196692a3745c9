import attrs
import torch
import torch.nn.functional as F
import torch.nn.utils.prune
import torch.utils.checkpoint
from torch import nn

import lmloom
import lmloom_transformer


class OwnDropout(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.generator = torch.Generator().manual_seed(width)

    def forward(self, y):
        return y * (torch.rand(y.shape, generator=self.generator) > 0.2) if self.training else y


class Module(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.owndropout = OwnDropout(width)

    def forward(self, y):
        y = F.layer_norm(y, y.shape[-1:])
        width = y.shape[-1]
        y = F.pad(y, (1, 2)).narrow(-1, 2, width)
        y = self.owndropout(y)
        y = 1 - 2 * (0.5 - y).sigmoid() + y * True
        y = y * (1 + 0.2 * len(y.argmax(-1).unique()))
        return F.rms_norm(y, y.shape[-1:], eps=0.1)


@attrs.frozen
class Part(lmloom_transformer.Norm):
    def build(self, blueprint, transformer):
        return Module(blueprint.width)


@lmloom.hookimpl
def lmloom_register(registry):
    registry.add(Part.kind, "random", Part)
