"""Encoders that update a state: h = f(h, x).

On a stream they train by truncated BPTT: the state goes on from one window to the next, and the
gradient stops at the edge. Regularizers find the site "hidden" between the layers.
"""

import abc
import math
from collections.abc import Collection
from typing import Any, Literal

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom

LayerState = tuple[Tensor, ...]  # h, and an LSTM's c, each [batch, width]


@attrs.frozen
class Recurrent(lmloom.Encoder):
    recurrent = True
    any_input_width = True

    width: int = lmloom.option(256, "Size of the state.", at_least=1)
    layers: int = lmloom.option(1, "Layers, each reading the outputs of the last.", at_least=1)

    @abc.abstractmethod
    def layer(self, input_width: int) -> nn.RNNBase: ...

    @property
    def honours(self) -> Collection[str]:  # type: ignore[override]
        """A subclass with other modules has to say so itself."""
        cls = type(self)
        own = cls.build is Recurrent.build and cls.layer in (RNN.layer, GRU.layer, LSTM.layer)
        return ("capacity",) if own else ()

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Stack(self, blueprint)

    def bound(self, module: nn.Module) -> float:
        return math.sqrt(self.width)  # Each feature lies between -1 and 1.


@attrs.frozen
class RNN(Recurrent):
    """An Elman network: h = activation(W h + U x + b). With ReLU its state is unbounded."""

    activation: Literal["tanh", "relu"] = lmloom.option("tanh", "The nonlinearity.")

    def layer(self, input_width: int) -> nn.RNNBase:
        return nn.RNN(input_width, self.width, nonlinearity=self.activation, batch_first=True)

    def bound(self, module: nn.Module) -> float:
        return math.inf if self.activation == "relu" else super().bound(module)


@attrs.frozen
class GRU(Recurrent):
    """Gated recurrent units: h = z * h + (1 - z) * n, where a gate resets h for the candidate n."""

    def layer(self, input_width: int) -> nn.RNNBase:
        return nn.GRU(input_width, self.width, batch_first=True)


@attrs.frozen
class LSTM(Recurrent):
    """Long short-term memory: c = f * c + i * u, and h = o * tanh(c)."""

    def layer(self, input_width: int) -> nn.RNNBase:
        return nn.LSTM(input_width, self.width, batch_first=True)


class Stack(nn.Module):
    def __init__(self, options: Recurrent, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        later = [options.width] * (options.layers - 1)
        self.layers = nn.ModuleList(map(options.layer, [blueprint.width, *later]))
        self.sites = nn.ModuleList(blueprint.site("hidden", width) for width in later)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, state: list[LayerState] | None
    ) -> tuple[Tensor, list[LayerState]]:
        after, advance = [], _step if layout.capacity and x.shape[1] == 1 else _recur
        for index, layer in enumerate(self.layers):  # x: [batch, time, width]
            if index:
                x = self.sites[index - 1](x, layout)
            x, layer_state = advance(layer, x, state[index] if state else ())
            after.append(layer_state)
        return x, after


def _recur(layer: nn.Module, x: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
    """Run torch's layer, whose state is [layers, batch, width], or for an LSTM a pair of those."""
    paired = isinstance(layer, nn.LSTM)
    before = tuple(vector[None].contiguous() for vector in state)
    # Rounding would pile up over the steps, so the recurrence keeps its own precision.
    with torch.autocast(x.device.type, enabled=False):
        x = x.to(next(layer.parameters()).dtype)
        x, after = layer(x, None if not before else before if paired else before[0])
    return x, tuple(vector[0] for vector in (after if paired else [after]))


def _step(layer: Any, x: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
    """Compute one token by hand, since torch's layers take longer than that to set up."""
    with torch.autocast(x.device.type, enabled=False):
        given = F.linear(x[:, 0].to(state[0].dtype), layer.weight_ih_l0, layer.bias_ih_l0)
        kept = F.linear(state[0], layer.weight_hh_l0, layer.bias_hh_l0)
    if isinstance(layer, nn.LSTM):
        i, f, u, o = (given + kept).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * u.tanh()
        state = o.sigmoid() * c.tanh(), c
    elif isinstance(layer, nn.GRU):
        r, z, _ = (given + kept).sigmoid().chunk(3, -1)
        n = (given.chunk(3, -1)[2] + r * kept.chunk(3, -1)[2]).tanh()
        state = (n + z * (state[0] - n),)
    else:
        state = (getattr(torch, layer.nonlinearity)(given + kept),)
    return state[0][:, None], state
