"""What counting FLOPs adds to the steps of a run whose steps all cost alike.

Two copies of a model take the same steps in turns, and only one of them is counted.

    python benchmarks/counting.py
"""

import time

import torch

import lmloom
from lmloom._training.step import Step

CASES = [(32, 8, 200), (96, 16, 200), (96, 16, 1000), (256, 16, 200)]  # width, rows, steps
CONTEXT = 64


def overhead(width: int, rows: int, steps: int) -> tuple[float, float]:
    """The seconds of a step without the count, and the share that the count adds."""
    spec = {
        "tokenizer": "byte",
        "model": {"context": CONTEXT},
        "encoder": {"type": "transformer", "width": width, "layers": 2},
        "train": {"batch_size": rows},
    }
    models = [lmloom.build(spec).train() for _ in range(3)]
    warm, counted, plain = (
        Step(lmloom.Replica(m), lmloom.Progress(model=m, steps=steps)) for m in models
    )
    plain.flops = lmloom.FlopMeter()
    batch = lmloom.Batch.from_ids(torch.randint(256, (rows, CONTEXT + 1)))
    warm.take(batch)
    seconds = {counted: 0.0, plain: 0.0}
    for step in range(steps):
        for taker in (counted, plain) if step % 2 else (plain, counted):
            start = time.perf_counter()
            taker.take(batch)
            seconds[taker] += time.perf_counter() - start
    return seconds[plain] / steps, seconds[counted] / seconds[plain] - 1


if __name__ == "__main__":
    for width, rows, steps in CASES:
        step, share = overhead(width, rows, steps)
        print(f"width {width}, {steps:,} steps of {1000 * step:.1f} ms: {share:+.1%}")
