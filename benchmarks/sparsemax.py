"""The sparsemax loss, forward and backward on 512 x 50,257 logits, beside softmax and entmax."""

import functools
from collections.abc import Callable

import entmax
import torch
from torch import Tensor

import harness
import lmloom

ROUNDS = 3


def both_ways(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor) -> None:
    torch.autograd.grad(loss(logits, targets).sum(), logits)


def main() -> None:
    torch.manual_seed(0)
    logits, targets = torch.randn(512, 50_257, requires_grad=True), torch.randint(50_257, (512,))
    losses = {
        "lmloom": lmloom.get("projection", "sparsemax")().loss,
        "our softmax": lmloom.get("projection", "softmax")().loss,
        "entmax": entmax.sparsemax_loss,
        **{
            f"entmax, k={k}": functools.partial(entmax.sparsemax_loss, k=k)
            for k in (8, 16, 32, 64, 128)
        },
    }
    jobs = (functools.partial(both_ways, loss, logits, targets) for loss in losses.values())
    own, *peers = harness.rounds(ROUNDS, *jobs)
    print(harness.machine())
    for name, peer in zip([*losses][1:], peers, strict=True):
        print(f"sparsemax beside {name}: {harness.ratio(peer, own)}")


if __name__ == "__main__":
    main()
