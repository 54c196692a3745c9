"""Checkpoints: weights under their plain names, and beside them any tree of other state."""

import contextlib
import copy
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import safetensors
from torch import Tensor, nn

from lmloom._errors import LmloomError
from lmloom._model.network import Network
from lmloom._model.weights import fill_weights
from lmloom._training.tensor_file import checksum, gathered, write_tensors

_STATE = "state/"

Keys = tuple[Any, ...]  # The way to a value in a tree.


class Checkpointer:
    """Keeps the best weights in memory. A run with a folder has a subclass that writes there."""

    folder: Path | None = None

    def start(self, *, resumed: bool) -> None:
        pass

    def log(self, row: Mapping[str, Any]) -> None:
        pass

    def save_latest(self, model: nn.Module, state: Any) -> None:
        pass

    def save_best(self, model: nn.Module) -> None:
        frozen = base_weights(model)
        self._best = copy.deepcopy({k: v for k, v in model.state_dict().items() if k not in frozen})

    def finish(self, model: nn.Module) -> None:
        """Leave the best weights in the model."""
        model.load_state_dict(model.state_dict() | self._best)

    def whereabouts(self) -> str:
        return "The run has no folder, so nothing is saved."


class Follower(Checkpointer):
    """That of the other processes. It only hands over its shards as the main one writes."""

    def save_latest(self, model: nn.Module, state: Any) -> None:
        for _ in gathered(_contents(model, state)[0]):
            pass

    def save_best(self, model: nn.Module) -> None:
        self.save_latest(model, None)

    def finish(self, model: nn.Module) -> None:
        pass

    def whereabouts(self) -> str:
        return "The first process keeps the checkpoints."


def write_checkpoint(
    path: Path, model: nn.Module, state: Any, without: Collection[str] = ()
) -> None:
    tensors, header = _contents(model, state)
    write_tensors(path, {k: v for k, v in tensors.items() if k not in without}, header)


def base_weights(model: nn.Module) -> dict[str, Tensor]:
    """Those that are frozen beside an adapter, and so need saving only once."""
    if not (isinstance(model, Network) and any(each.lasting for each in model.spec.adapter)):
        return {}
    own = model.named_parameters(remove_duplicate=False)
    frozen = {name for name, parameter in own if not parameter.requires_grad}
    return {_plain(name): tensor for name, tensor in model.state_dict().items() if name in frozen}


def _contents(model: nn.Module, state: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors in `state` are stored as tensors, and the rest as JSON in the file's header."""
    extra: dict[str, Tensor] = {}
    header = {_STATE: json.dumps(_flatten(state, extra))}
    return {_plain(name): tensor for name, tensor in model.state_dict().items()} | extra, header


class Checkpoint:
    """Reads only what `write_checkpoint` wrote. A `base` has the weights that it left out."""

    def __init__(self, path: Path, base: Self | None = None) -> None:
        self.path = path
        with self._opened() as file:
            self.names, self.header = set(file.keys()), file.metadata() or {}
        try:
            self.checksums = dict(json.loads(self.header["checksums"]))
        except (KeyError, TypeError, ValueError):
            raise LmloomError(f"{path} is damaged: it has no checksums") from None
        self._elsewhere = dict.fromkeys(base.names - self.names, base) if base else {}
        self.names |= self._elsewhere.keys()
        self.checksums |= {name: each.checksums.get(name) for name, each in self._elsewhere.items()}

    def fill(self, model: nn.Module, width: str = "float32") -> None:
        """Load every weight of `model`, or say which one the file gets wrong."""
        names = {name for name in self.names if not name.startswith(_STATE)}
        for name in sorted(names ^ model.state_dict().keys()):
            if name in names:
                raise LmloomError(f"{self.path} has a weight {name}, which this model does not")
            raise LmloomError(f"{self.path} lacks the weight {name}")
        fill_weights(model, self._tensor, self.path, width)

    def map_into(self, model: nn.Module) -> None:
        """Weights that are read from the file when they are first used, and are not checked."""
        own = model.state_dict(keep_vars=True)
        with self._opened() as file:
            for name, tensor in own.items():
                tensor.data = file.get_tensor(name)
        model.load_state_dict(own, assign=True)  # Modules get to hear of their new state.

    @property
    def weight_checksums(self) -> list[int]:
        return [value for name, value in self.checksums.items() if not name.startswith(_STATE)]

    def state(self, place: Callable[[Keys, Tensor], Tensor] = lambda _, tensor: tensor) -> Any:
        """Of each tensor, only what `place` makes of it is kept."""
        tree = json.loads(self._checked(_STATE, self.header.get(_STATE, "")))
        return _rebuild(tree, lambda keys, name: place(keys, self._tensor(name)).clone())

    def _tensor(self, name: str) -> Tensor:
        if name in self._elsewhere:
            return self._elsewhere[name]._tensor(name)
        with self._opened() as file:  # An open file keeps all that was read from it in memory.
            tensor: Tensor = self._checked(name, file.get_tensor(name))
            return tensor

    def _checked(self, name: str, value: Any) -> Any:
        if checksum(value) != self.checksums.get(name):
            raise LmloomError(f"{self.path} is damaged: {name} does not match its checksum")
        return value

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with safetensors.safe_open(self.path, framework="pt") as file:
                yield file
        except (safetensors.SafetensorError, OSError) as error:
            raise LmloomError(f"{self.path} is damaged: {error}") from None


def weight_checksums(model: nn.Module) -> list[int]:
    return [checksum(each.detach().cpu()) for each in model.state_dict().values()]


def _plain(name: str) -> str:
    """Without the step that `torch.compile` adds to the names inside a module which it wraps."""
    return name.replace("_orig_mod.", "")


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


def _rebuild(tree: Any, read: Callable[[Keys, str], Tensor], keys: Keys = ()) -> Any:
    match tree:
        case {"tensor": name}:
            return read(keys, name)
        case {"dict": pairs}:
            return {key: _rebuild(value, read, (*keys, key)) for key, value in pairs}
        case {"list": items} | {"tuple": items}:
            rebuilt = [_rebuild(item, read, (*keys, index)) for index, item in enumerate(items)]
            return rebuilt if "list" in tree else tuple(rebuilt)
    return tree
