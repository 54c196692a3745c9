"""The LSTM: c = f * c + i * u, and h = o * tanh(c)."""

import attrs
import torch
from torch import Tensor, nn

import lmloom

LayerState = tuple[Tensor, Tensor]  # h and c, each [batch, width]


@attrs.frozen
class LSTM(lmloom.Encoder):
    """Long short-term memory.

    On a stream it trains by truncated BPTT: the state goes on from one window to the next, and
    the gradient stops at the edge. Regularizers find the site "hidden" between the layers.
    """

    recurrent = True
    any_input_width = True

    width: int = lmloom.option(256, "Size of the state.", at_least=1)
    layers: int = lmloom.option(1, "LSTMs stacked on each other.", at_least=1)

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Stack(self, blueprint)


class Stack(nn.Module):
    def __init__(self, options: LSTM, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        width, later = options.width, range(options.layers - 1)
        widths = [blueprint.width, *(width for _ in later)]
        self.layers = nn.ModuleList(nn.LSTM(each, width, batch_first=True) for each in widths)
        self.sites = nn.ModuleList(blueprint.site("hidden", width) for _ in later)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, state: list[LayerState] | None
    ) -> tuple[Tensor, list[LayerState]]:
        after = []
        for index, layer in enumerate(self.layers):  # x: [batch, time, width]
            if index:
                x = self.sites[index - 1](x, layout)
            # Rounding would pile up over the steps, so the recurrence keeps its own precision.
            with torch.autocast(x.device.type, enabled=False):
                before = state and tuple(each[None].contiguous() for each in state[index])
                x, (h, c) = layer(x.to(next(layer.parameters()).dtype), before)
            after.append((h[0], c[0]))
        return x, after
