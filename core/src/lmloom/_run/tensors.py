"""Checkpoints: weights under their plain names, and beside them any tree of other state."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from lmloom._errors import LmloomError
from lmloom._network.weights import fill_weights

_STATE = "state/"


def write_checkpoint(path: Path, model: nn.Module, state: Any) -> None:
    """The tensors in `state` are stored as tensors, and the rest as JSON in the file's header."""
    extra: dict[str, Tensor] = {}
    header = {"state": json.dumps(_flatten(state, extra))}
    tensors, storages = {}, set()
    weights = {_plain(name): tensor for name, tensor in model.state_dict().items()}
    for name, tensor in (weights | extra).items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor  # safetensors shares none
        storages.add(storage)
    safetensors.torch.save_file(tensors, path, header)


def read_weights(path: Path, model: nn.Module) -> None:
    """Load every weight of `model`, or say which one the file gets wrong."""
    with _opened(path) as file:
        names = {name for name in file.keys() if not name.startswith(_STATE)}  # noqa: SIM118
    for name in sorted(names ^ model.state_dict().keys()):
        if name in names:
            raise LmloomError(f"{path} has a weight {name}, which this model does not")
        raise LmloomError(f"{path} lacks the weight {name}")

    def read(name: str) -> Tensor:
        with _opened(path) as file:  # An open file keeps all that was read from it in memory.
            tensor: Tensor = file.get_tensor(name)
            return tensor

    fill_weights(model, read, path)


def read_state(path: Path) -> Any:
    with _opened(path) as file:
        return _rebuild(json.loads(file.metadata()["state"]), file)


def _plain(name: str) -> str:
    """Without the step that `torch.compile` adds to the names inside a module which it wraps."""
    return name.replace("_orig_mod.", "")


def _opened(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="pt")
    except (safetensors.SafetensorError, OSError) as error:
        raise LmloomError(f"{path} is damaged: {error}") from None


def _flatten(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON knows neither tuples nor number keys, so each container is tagged with its type."""
    if isinstance(tree, Tensor):
        name = f"{_STATE}{len(tensors)}"
        tensors[name] = tree
        return {"tensor": name}
    if isinstance(tree, Mapping):
        return {"dict": [[key, _flatten(value, tensors)] for key, value in tree.items()]}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": [_flatten(v, tensors) for v in tree]}
    return tree


def _rebuild(tree: Any, file: Any) -> Any:
    match tree:
        case {"tensor": name}:
            return file.get_tensor(name).clone()
        case {"dict": pairs}:
            return {key: _rebuild(value, file) for key, value in pairs}
        case {"list": items}:
            return [_rebuild(item, file) for item in items]
        case {"tuple": items}:
            return tuple(_rebuild(item, file) for item in items)
    return tree
