"""An encoder whose layers keep state or take gradients, in the ways that people do."""

import collections
import random

import attrs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lmloom
from support import train


@attrs.define
class Tally:
    calls: int = 0


class Block(nn.Module):
    """Its `idiom` stands between two matrices, of which the second starts at zero."""

    def __init__(self, idiom):
        super().__init__()
        self.idiom, self.up, self.down = idiom, nn.Linear(16, 16), nn.Linear(16, 16)
        nn.init.zeros_(self.down.weight)
        self.register_buffer("shift", torch.zeros(16))
        self.offset = nn.Parameter(torch.zeros(16), requires_grad=False)
        self.calls, self.tally = 0, Tally()
        self.generator, self.numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def forward(self, x, layout):
        return x + self.down(self.idiom(self, x, layout).tanh())


class Blocks(nn.Module):
    def __init__(self, idiom):
        super().__init__()
        self.layers = nn.ModuleList([Block(idiom), Block(idiom)])

    def forward(self, x, layout, state):
        for layer in [*self.layers, self.layers[0]]:
            x = layer(x, layout=layout)
        return x, None


def encoder_with(idiom):
    @attrs.frozen
    class Stranger(lmloom.Encoder):
        """Three calls of two blocks."""

        width: int = 16

        def build(self, blueprint):
            return Blocks(idiom)

    return Stranger()


def previous(block, x, layout):
    y = block.up(x) + layout.memo.get("previous", 0)
    layout.memo["previous"] = y
    return y


def all_earlier(block, x, layout):
    earlier = layout.memo.setdefault("all", collections.defaultdict(list))["outputs"]
    earlier.append(block.up(x))
    return sum(earlier)


def running_sum(block, x, layout):
    total = layout.memo.setdefault("sum", torch.zeros_like(x))
    total += block.up(x)
    return total


def object_in_memo(block, x, layout):
    tally = layout.memo.setdefault("tally", Tally())
    tally.calls += 1
    return block.up(x) * tally.calls


def balancing(block, x, layout):
    y = block.up(x) + block.shift
    block.shift.data -= 0.1 * y.detach().mean((0, 1)).sign()
    return y


def balancing_by_parameter(block, x, layout):
    y = block.up(x) + block.offset
    block.offset -= 0.1 * y.detach().mean((0, 1)).sign()
    return y


def counters(block, x, layout):
    block.calls += 1
    block.tally.calls += 1
    y = block.up(x) / block.tally.calls
    return y.sin() if block.calls > 2 else y


def own_noise(block, x, layout):
    noise = torch.rand(16, generator=block.generator) + block.numpy.random() + random.random()
    return F.dropout(block.up(x), 0.2) * noise


def in_place(block, x, layout):
    x *= 0.5
    return block.up(x.clone())


def penalty(block, x, layout):
    y = block.up(x)
    lmloom.report("size", y.square().mean(), weight=0.5)
    return y


def inner_gradient(block, x, layout):
    with torch.enable_grad():
        y = block.up(x).requires_grad_()
        return y - torch.autograd.grad(y.sin().square().sum(), y, create_graph=True)[0]


def inner_backward(block, x, layout):
    if torch.is_grad_enabled():
        block.up(x.detach()).square().mean().backward()
    return block.up(x)


def functional(block, x, layout):
    y = counters(block, penalty(block, previous(block, x, layout), layout), layout)
    return torch.func.grad(lambda y: y.sin().sum())(y)


def straight_through(block, x, layout):
    y = block.up(x)
    y.data = y.data.round()
    return y


def own_checkpoint(block, x, layout):
    return checkpoint(lambda x: block.up(x).sin(), x, use_reentrant=False)


IDIOMS = [
    *(previous, all_earlier, running_sum, object_in_memo, balancing, balancing_by_parameter),
    *(counters, own_noise, in_place, penalty, inner_gradient, inner_backward, functional),
    *(straight_through, own_checkpoint),
]


def at_the_start(spec, work, *, recompute):
    """What `work` makes of the model of a run, before the first step."""

    class Done(Exception):
        pass

    class Working(lmloom.Callback):
        def on_start(self, progress):
            raise Done(work(progress.model))

    with pytest.raises(Done) as done:
        train(spec | {"callback": [Working()]}, overrides={"train.recompute": recompute})
    return done.value.args[0]


def outcome(spec, **options):
    random.seed(0)
    model = train(spec, overrides={f"train.{name}": value for name, value in options.items()})
    blocks = [each for each in model.modules() if isinstance(each, Block)]
    counts = [(each.calls, each.tally.calls, each.numpy.random()) for each in blocks]
    return model.state_dict(), counts, [row.get("loss", 0) for row in model.history]
