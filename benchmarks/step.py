"""One training step of the same model, batch and optimizer: `lmloom train`, and a plain loop.

Each runs in a process of its own, on random tokens. The first steps are not timed.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import harness

# The symbols, layers, heads, width, context and batch; then the steps that warm up, and all steps.
CASES = {
    "small": ((65, 4, 4, 128, 64, 12), 10, 110),
    "wide": ((65, 4, 4, 256, 64, 12), 10, 60),
    "large": ((50_000, 2, 4, 256, 128, 32), 1, 4),
    "gpu": ((50_304, 12, 12, 768, 1024, 16), 20, 70),
    "gpu-tiny": ((65, 1, 2, 16, 16, 4), 1, 10),
}

NANOGPT = {
    "model.tie": "true",
    "model.bias": "false",
    "model.embedding": "learned",
    "encoder.feed_forward.expansion": 4,
    "encoder.positions": "learned",
    "encoder.attention.qk_norm": "false",
    "encoder.feed_forward.activation": "gelu",
    "optimizer": '{type = "adamw", lr = 1e-3}',
}


def train(case: str) -> harness.Run:
    (symbols, layers, heads, width, context, batch), _, steps = CASES[case]
    words = [f"w{number}" for number in range(symbols - 2)]  # beside EOS and the unknown word
    settings = {
        "data.validation": 0,
        "tokenizer": f'{{type = "word", vocab_size = {symbols}}}',
        "model.context": context,
        "encoder": f"{{layers = {layers}, heads = {heads}, width = {width}}}",
        "regularizer": [],
        "train": f"{{steps = {steps}, eval_every = {steps}, batch_size = {batch}}}",
        "train.device": _device(case),
        "train.compile": str(case == "gpu").lower(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "words.txt")
        text.write_text(" ".join(words + random.Random(0).choices(words, k=200_000)))
        flags = (f"--set={key}={value}" for key, value in (settings | NANOGPT).items())
        return harness.train(f"--data={text}", *flags)


def ours(case: str) -> tuple[float, int]:
    _, warm, steps = CASES[case]
    run = train(case)
    clock = {row["step"]: row["seconds"] for row in run.history if "loss" in row}
    return (clock[steps] - clock[warm]) / (steps - warm), run.peak_bytes


def peer(case: str) -> float:
    import torch

    import plain_gpt

    sizes, warm, steps = CASES[case]
    shape, device, clock = plain_gpt.Shape(*sizes), _device(case), []
    model = plain_gpt.GPT(shape).to(device)
    optimizer, forward = plain_gpt.adamw(model), torch.compile(model) if case == "gpu" else model
    for count in (warm, steps - warm):
        for _ in range(count):
            windows = torch.randint(shape.symbols, (shape.batch, shape.context + 1), device=device)
            plain_gpt.step(forward, optimizer, windows)
        torch.get_device_module(device).synchronize()
        clock.append(time.perf_counter())
    return (clock[1] - clock[0]) / (steps - warm)


def limit(case: str) -> tuple[float, float]:
    """The operations in a step, and the most that the device does in a second."""
    import torch

    import plain_gpt

    device, size = _device(case), 8192 if case == "gpu" else 1536
    x = torch.randn(size, size, device=device, dtype=torch.bfloat16 if case == "gpu" else None)
    fastest = min(harness.rounds(12, lambda: (x @ x)[0, 0].item())[0])
    return plain_gpt.Shape(*CASES[case][0]).flops, 2 * size**3 / fastest


def _device(case: str) -> str:
    return "cuda" if case.startswith("gpu") else "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="store_true", help="be the peer's process")
    options = parser.parse_args()
    if options.peer:
        print(peer(options.case))
        return
    # This process imports torch last, as a child's peak memory starts at its parent's.
    pairs = [
        (ours(options.case), harness.process(__file__, options.case, "--peer"))
        for _ in range(options.rounds)
    ]
    (own, peak), theirs = zip(*(a for a, _ in pairs), strict=True), [b for _, b in pairs]
    seconds, (flops, rate) = statistics.median(own), limit(options.case)
    symbols, *_, context, batch = CASES[options.case][0]
    print(harness.machine(gpu=_device(options.case) == "cuda"))
    print(f"a step with {symbols:,} symbols: {harness.ratio([r.summary for r in theirs], own)}")
    print(
        f"  {seconds:.3f} s, {batch * context / seconds:,.0f} tokens/s: "
        f"{flops / seconds / rate:.0%} of the {rate / 1e9:,.0f} GFLOPS of a large matrix product"
    )
    print(
        f"  peak memory {max(peak) / 1e9:.2f} GB, and the peer's {theirs[0].peak_bytes / 1e9:.2f}"
    )


if __name__ == "__main__":
    main()
