"""No output may depend on a later token. The laws ask that of a part, and a trial of a model."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from lmloom._config.spec import training_window
from lmloom._devkit.laws.law import require_same
from lmloom._model.modes import restoring_modes
from lmloom._model.network import Network
from lmloom._runtime.devices import RNG_LOCK, seeded

_LONGEST = 256  # tokens


def require_causal(outputs: Callable[[Tensor, bool], Tensor], ids: Tensor) -> None:
    """`outputs(ids, training)` is [rows, time, features], and draws the same numbers each time."""
    length = ids.shape[1]
    for mode, training in (("evaluation", False), ("training", True)):
        before = outputs(ids, training)
        for t in (t for t in (length - 1, 5, 1) if 0 < t < length):
            changed = torch.cat([ids[:, :t], (ids[:, t:] == 0).long()], dim=1)
            story = f"in {mode}, [row, time, feature] after changing the tokens from time {t}"
            require_same(story, before[:, :t], outputs(changed, training)[:, :t])


def require_causal_model(model: Network) -> None:
    if model.spec.encoder.direction == "bidirectional":
        return
    original = copy.deepcopy(model.state_dict())

    def outputs(ids: Tensor, training: bool) -> Tensor:
        model.load_state_dict(original)  # A pass in training may change a buffer.
        add_noise(model)
        with RNG_LOCK, seeded(0, model.device), torch.no_grad(), restoring_modes(model):
            found = model.train(training).advance(ids.to(model.device))[0]
            if model.spec.head.outputs == "tokens":
                found = model.logits(found.flatten(0, 1)).unflatten(0, ids.shape)
        return found.cpu()

    shape = 2, min(training_window(model.spec), _LONGEST)
    try:
        require_causal(outputs, torch.randint(model.tokenizer.size, shape, generator=_generator()))
    finally:
        model.load_state_dict(original)


def add_noise(model: Network) -> None:
    """To every weight, frozen ones too. Fresh zeros would hide most faults."""
    generator = _generator()
    for parameter in (each.detach() for each in model.parameters()):
        scale = (parameter[0].numel() if parameter.ndim > 1 else 25) ** -0.5
        parameter += scale * torch.randn(parameter.shape, generator=generator).to(parameter)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
