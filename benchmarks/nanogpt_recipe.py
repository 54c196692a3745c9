"""The peer: the settings of nanoGPT's CPU recipe for tiny Shakespeare, in plain PyTorch."""

import math
import time

import torch

import plain_gpt

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
STEPS, WARMUP, PEAK_RATE, LAST_RATE = 2000, 100, 1e-3, 1e-4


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
    model = plain_gpt.GPT(plain_gpt.Shape(len(alphabet), LAYERS, HEADS, WIDTH, CONTEXT, BATCH))
    optimizer = plain_gpt.adamw(model)

    start = time.perf_counter()
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        plain_gpt.step(model, optimizer, windows[torch.randint(len(windows), (BATCH,))])
    seconds = time.perf_counter() - start

    with torch.no_grad():
        held_out = ids[cut:].unfold(0, CONTEXT + 1, CONTEXT)
        total = sum(model(batch).item() * len(batch) for batch in held_out.split(64))
    return seconds, total / len(held_out)
