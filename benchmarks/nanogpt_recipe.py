"""The peer: the settings of nanoGPT's CPU recipe for tiny Shakespeare, in plain PyTorch."""

import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
STEPS, WARMUP, PEAK_RATE, LAST_RATE = 2000, 100, 1e-3, 1e-4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = (nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.first_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class GPT(nn.Module):
    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.symbols, self.positions = nn.Embedding(symbols, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(
            *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False)
        )
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * LAYERS if residual else 1))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.body(self.symbols(windows[:, :-1]) + self.positions.weight)
        logits = F.linear(hidden, self.symbols.weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def rate(step: int) -> float:
    if step < WARMUP:
        return PEAK_RATE * (step + 1) / WARMUP
    turned = math.pi * (step - WARMUP) / (STEPS - WARMUP)
    return LAST_RATE + (PEAK_RATE - LAST_RATE) * (1 + math.cos(turned)) / 2


def run(text: str, steps: int) -> tuple[float, float]:
    """The seconds of the first `steps` training steps alone, and the validation loss after them."""
    torch.manual_seed(1)
    alphabet = {character: index for index, character in enumerate(sorted(set(text)))}
    ids, cut = torch.tensor([alphabet[character] for character in text]), len(text) * 9 // 10
    windows = ids[:cut].unfold(0, CONTEXT + 1, 1)
    model = GPT(len(alphabet))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))

    start = time.perf_counter()
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        optimizer.zero_grad()
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    seconds = time.perf_counter() - start

    with torch.no_grad():
        held_out = ids[cut:].unfold(0, CONTEXT + 1, CONTEXT)
        total = sum(model(batch).item() * len(batch) for batch in held_out.split(64))
    return seconds, total / len(held_out)
