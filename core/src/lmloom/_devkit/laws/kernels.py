"""The laws of kernels."""

import itertools

import attrs
import torch
import torch.nn.functional as F

from lmloom._devkit.laws.law import Unchecked, law, require_same
from lmloom._devkit.laws.parts import Bench
from lmloom._model.kernels import Kernels
from lmloom._runtime.devices import pick_device


@attrs.define
class KernelsBench(Bench):
    part: Kernels

    def device(self) -> torch.device:
        for device in filter(self.part.suits, (torch.device("cpu"), pick_device("auto"))):
            return device
        raise Unchecked("It suits no device of this machine.")

    @law("the last rows and columns of sizes that are not round, and each type of weight")
    @torch.no_grad()
    def products(self) -> None:
        """`linear` gives torch's product with the widened matrix, or None."""
        device, types = self.device(), (torch.float32, torch.bfloat16, torch.float16, torch.int8)
        for dtype, rows in itertools.product(types, (1, 5)):
            x, bias = torch.randn(rows, 1, 37, device=device), torch.randn(11, device=device)
            weight = (9 * torch.randn(11, 37, device=device)).to(dtype)
            scales = torch.rand(11, device=device) if dtype == torch.int8 else None
            wide = weight.float() if scales is None else weight * scales[:, None]
            if (found := self.part.linear(x, weight, bias, scales)) is not None:
                require_same(f"{rows} rows times {dtype}", F.linear(x, wide, bias), found)

    @law("whether `capture` takes its step exactly once, and what a replay reads")
    @torch.no_grad()
    def replays(self) -> None:
        """`capture` takes one step, and each call of what it returns takes another."""
        total, addend = torch.zeros(2, 3, device=self.device()), torch.ones(3, device=self.device())

        def step() -> None:
            total.copy_(2 * total + addend)

        replay = self.part.capture(step) or step
        addend += 1
        replay()
        require_same("2 * (2 * 0 + 1) + 2, in two steps", torch.full_like(total, 4), total)
