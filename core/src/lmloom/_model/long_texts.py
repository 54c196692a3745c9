"""One vector for a text that is longer than the context: the mean over its windows."""

from collections.abc import Callable

import torch
from torch import Tensor

from lmloom._interfaces.batch import WINDOWS, Batch

_AT_ONCE = 8192  # tokens, where no gradient has to be kept


def encode_windows(encode: Callable[[Batch], Tensor], batch: Batch, *, pool: bool) -> Tensor:
    """[batch, time, width], given what will `encode` rows that fit the context."""
    plan = batch.extras[WINDOWS]
    rows, starts = plan[..., 0].nonzero(as_tuple=True)
    lengths, prefix, places = plan[rows, starts].unbind(1)
    time = torch.arange(int(lengths.max()), device=plan.device)
    where = rows[:, None], (starts[:, None] + time).clamp(max=plan.shape[1] - 1)
    windows = Batch(
        ids=batch.ids[where],
        targets=batch.targets[where],
        real=time < lengths[:, None],
        scored=time == places[:, None],
        prefix=prefix,
    )
    size = len(rows) if torch.is_grad_enabled() else max(_AT_ONCE // len(time), 1)
    found = torch.cat(
        [encode(part)[part.scored_mask if pool else part.real_mask] for part in windows.split(size)]
    )
    shape = *batch.ids.shape, found.shape[1]
    if not pool:
        return found.new_zeros(shape).index_put((batch.real_mask,), found)
    sums = found.new_zeros(len(plan), found.shape[1]).index_add(0, rows, found)
    return (sums / torch.bincount(rows)[:, None])[:, None].expand(shape)
