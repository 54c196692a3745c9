"""A GPT and its training step in plain PyTorch, as a hand-written script has them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Shape(NamedTuple):
    symbols: int
    layers: int
    heads: int
    width: int
    context: int
    batch: int

    @property
    def flops(self) -> float:
        """Of the matrix products in one step, forward and backward."""
        layer = 12 * self.width**2 + 2 * self.context * self.width
        return 6 * self.batch * self.context * (self.layers * layer + self.symbols * self.width)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.first_norm, self.second_norm = (nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.first_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class GPT(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.symbols = nn.Embedding(shape.symbols, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width)
        blocks = (Block(shape.width, shape.heads) for _ in range(shape.layers))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(shape.width, bias=False))
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(
                    parameter, std=0.02 / math.sqrt(2 * shape.layers if residual else 1)
                )

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.body(self.symbols(windows[:, :-1]) + self.positions.weight)
        logits = F.linear(hidden, self.symbols.weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    """Fused on a GPU, and otherwise as torch has it."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=next(model.parameters()).is_cuda)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, windows: Tensor) -> None:
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=windows.is_cuda):
        loss = model(windows)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
