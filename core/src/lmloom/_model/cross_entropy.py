"""The output layer, the softmax and the cross-entropy as one, with their gradient by hand.

That gradient is the probabilities less one at the target. Autograd would pass over each chunk of
logits six times to find it, and on a CPU those passes take longer than the matrix products.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmloom._model.output import AccumulatingHead, ScaledOnTheWayBack

_SMALLEST = 1e-30  # A smaller probability may have lost its digits.


class SoftmaxLoss(ScaledOnTheWayBack):
    @staticmethod
    def forward(
        ctx: Any,
        targets: Tensor,
        chunks: list[slice],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        head, hidden_gradient = AccumulatingHead(weight, bias), torch.empty_like(hidden)
        total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        for rows in chunks:
            logits, ids = F.linear(hidden[rows], head.weight, head.bias), targets[rows]
            probabilities = torch.softmax(logits, -1, out=logits)
            right = probabilities[places := (torch.arange(len(ids)), ids)]
            if right.min() > _SMALLEST:
                total -= right.to(total.dtype).log().sum()
            else:
                logits = F.linear(hidden[rows], head.weight, head.bias)
                total += F.cross_entropy(logits.to(total.dtype), ids, reduction="sum")
            gradient = probabilities.index_put_(places, right - 1)
            hidden_gradient[rows] = gradient @ head.weight
            head.accumulate(hidden[rows], gradient)
            del logits, probabilities, gradient  # so that malloc can use their memory again
        ctx.save_for_backward(hidden_gradient, head.weight_gradient, head.bias_gradient)
        return total
