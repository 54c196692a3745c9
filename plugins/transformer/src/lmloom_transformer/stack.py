"""The transformer's modules.

    x = positions(inputs)
    x = x + attention(norm(x))        in each layer
    x = x + feed_forward(norm(x))
    outputs = norm(x)

Each name there is a part, and so are the sums. The matrices that write to the stream start at zero,
so each layer starts as the identity.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import attrs
import torch
from torch import Tensor, nn

import lmloom
from lmloom_transformer.tiles import in_first_text

if TYPE_CHECKING:
    from lmloom_transformer.transformer import Transformer

Block = Literal["attention", "feed_forward"]


class Stack(nn.Module):
    def __init__(self, options: Transformer, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        self.positions = options.build_positions(blueprint)
        self.segments = Segments(options.segments, options.width) if options.segments else None
        self.input_norm = options.build_norm(blueprint) if options.input_norm else None
        self.layers = nn.ModuleList(
            TransformerLayer(options.at(i), attrs.evolve(blueprint, layer=i))
            for i in range(options.layers)
        )
        self.residual = options.residual.build(blueprint, options)
        self.norm, self.post = options.build_norm(blueprint), options.norm_position == "post"

    def forward(
        self, x: Tensor, layout: lmloom.Layout, state: lmloom.State
    ) -> tuple[Tensor, lmloom.State]:
        start, caches = state or (0, None)  # x: [batch, time, width]
        positions = layout.positions
        if positions is None:
            positions = start + torch.arange(x.shape[1], device=x.device)[None]
        layout = attrs.evolve(layout, positions=positions)

        if self.positions is not None:
            x = self.positions(x, layout)
        if self.segments is not None:
            x = x + self.segments.of(x, layout)
        if self.input_norm is not None:
            x = self.input_norm(x)
        if self.post:
            x = self.norm(x)
        after: list[lmloom.State] = []
        x = self.residual(
            x, [InPass(layer, layout, caches, after) for layer in self.layers], layout
        )

        stateless = any(cache is None for cache in after)
        state = None if stateless else ((positions[:, -1:] + 1).expand(len(x), 1), after)
        return x if self.post else self.norm(x), state


class TransformerLayer(nn.Module):
    def __init__(self, options: Transformer, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        place = options.norm_position
        reads, writes = place != "output", place in ("sandwich", "output")
        replaced = options.input_norm == "instead" and blueprint.layer == 0

        def norm(wanted: bool) -> nn.Module | None:
            return options.build_norm(blueprint) if wanted else None

        self.post = place == "post"
        self.attention_norm = norm(reads and not replaced)
        self.attention = options.attention_at(0).build(blueprint, options)
        self.attention_output_norm = norm(writes)
        self.attention_site = blueprint.site("hidden", options.width)
        self.feed_forward_norm = norm(reads)
        self.feed_forward = options.feed_forward_at(0).build(blueprint)
        self.feed_forward_output_norm = norm(writes)
        self.feed_forward_site = blueprint.site("hidden", options.width)

    def forward(
        self, x: Tensor, layout: lmloom.Layout, cache: lmloom.State, only: Block | None = None
    ) -> tuple[Tensor, lmloom.State]:
        """The stream after both blocks, or what `only` one of them would add to it."""
        if only != "feed_forward":
            norm = self.attention_norm
            added, cache = self.attention(x if self.post else _normed(x, norm), layout, cache)
            added = self.attention_site(_normed(added, self.attention_output_norm), layout)
            x = self._write(x, added, norm, only)
        if only != "attention":
            norm = self.feed_forward_norm
            added = self.feed_forward(x if self.post else _normed(x, norm), layout)
            added = self.feed_forward_site(_normed(added, self.feed_forward_output_norm), layout)
            x = self._write(x, added, norm, only)
        return x, cache

    def _write(
        self, x: Tensor, added: Tensor, norm: nn.Module | None, only: Block | None
    ) -> Tensor:
        if not self.post:
            return added if only else x + added
        stream = _normed(x + added, norm)
        return stream - x if only else stream


def _normed(x: Tensor, norm: nn.Module | None) -> Tensor:
    normed: Tensor = x if norm is None else norm(x)
    return normed


@attrs.define
class InPass:
    """A layer as the residual part sees it. Each call of attention has its own cache, in order."""

    module: Callable[..., tuple[Tensor, lmloom.State]]
    layout: lmloom.Layout
    before: list[lmloom.State] | None
    after: list[lmloom.State]

    def __call__(self, x: Tensor, *only: Block) -> Tensor:
        cache = self.before[len(self.after)] if self.before else None
        x, cache = self.module(x, self.layout, cache, *only)
        self.after.append(cache)
        return x

    def attention(self, x: Tensor) -> Tensor:
        return self(x, "attention")

    def feed_forward(self, x: Tensor) -> Tensor:
        x, _ = self.module(x, self.layout, None, "feed_forward")
        return x


class Segments(nn.Embedding):
    """A vector for the first text of a pair, and one for the second."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__(count, width)
        nn.init.zeros_(self.weight)

    def of(self, x: Tensor, layout: lmloom.Layout) -> Tensor:
        if layout.prefix is None or len(self.weight) == 1:
            return self.weight[0]
        first = in_first_text(layout, torch.arange(x.shape[1], device=x.device))
        return torch.where(first[..., None], self.weight[0], self.weight[1])
