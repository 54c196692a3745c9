"""The sparsemax loss, forward and backward on 512 x 50,257 logits, beside the entmax package."""

import functools
import statistics
import time
from collections.abc import Callable

import entmax
import torch
from torch import Tensor

import harness
import lmloom

ROUNDS = 5


def seconds(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor) -> float:
    start = time.perf_counter()
    torch.autograd.grad(loss(logits, targets).sum(), logits)
    return time.perf_counter() - start


def main() -> None:
    torch.manual_seed(0)
    logits, targets = torch.randn(512, 50_257, requires_grad=True), torch.randint(50_257, (512,))
    losses = {
        "lmloom": lmloom.get("projection", "sparsemax")().loss,
        "entmax": entmax.sparsemax_loss,
        **{
            f"entmax, k={k}": functools.partial(entmax.sparsemax_loss, k=k)
            for k in (8, 16, 32, 64, 128)
        },
    }
    rounds = [[seconds(loss, logits, targets) for loss in losses.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print(harness.machine())
    for name, median in zip(losses, medians, strict=True):
        print(f"{name:14} {median:.3f} s  {median / medians[0]:.1f} times ours")


if __name__ == "__main__":
    main()
