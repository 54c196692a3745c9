"""A base for torch optimizers that starts at once."""

import inspect

import torch


class EagerOptimizer(torch.optim.Optimizer):
    """torch guards these methods against its compiler, and imports the compiler to do so.

    That takes as long as importing torch, and a short run would feel it. No optimizer here is
    compiled, so they use the same methods without the guard.
    """

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)
