"""torch optimizers that start at once."""

import functools
import inspect
from collections.abc import Callable

import torch


class EagerOptimizer(torch.optim.Optimizer):
    """torch guards these methods against its compiler, and imports the compiler to do so.

    That takes as long as importing torch, and a short run would feel it. No optimizer here is
    compiled, so they use the same methods without the guard.
    """

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)


@functools.cache
def eager(cls: type[torch.optim.Optimizer]) -> Callable[..., torch.optim.Optimizer]:
    """One of torch's own optimizers, with the same arithmetic and no guards."""
    step = torch.no_grad()(inspect.unwrap(cls.step))
    return type(cls.__name__, (EagerOptimizer, cls), {"step": step})
