"""Checkpoints: weights under their plain names, and beside them any tree of other state.

A checkpoint is a safetensors file. It is written one tensor at a time, whereas the library's writer
would need them all at once.
"""

import contextlib
import copy
import json
import math
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import attrs
import safetensors
import torch
from torch import Tensor, nn

from lmloom._errors import LmloomError
from lmloom._interfaces.network import Network
from lmloom._interfaces.parallel import Replica
from lmloom._model.weights import fill_weights

_STATE = "state/"
_OTHER_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}

Keys = tuple[Any, ...]  # The way to a value in a tree.
Gather = Callable[[Mapping[str, Tensor]], Iterable[Tensor]]  # Gives each tensor whole, in turn.


# During a run


class Checkpointer:
    """Keeps the best weights in memory. A run with a folder has a subclass that writes there."""

    folder: Path | None = None

    def __init__(self, replica: Replica) -> None:
        self.replica, self.model = replica, replica.model

    def start(self, *, resumed: bool) -> None:
        pass

    def log(self, row: Mapping[str, Any]) -> None:
        pass

    def save_latest(self, state: Any) -> None:
        pass

    def save_best(self) -> None:
        weights, frozen = self.model.state_dict(), base_weights(self.model)
        self._best = copy.deepcopy({name: weights[name] for name in weights if name not in frozen})

    def finish(self) -> None:
        """Leave the best weights in the model."""
        self.model.load_state_dict(self.model.state_dict() | self._best)

    def whereabouts(self) -> str:
        return "The run has no folder, so nothing is saved."

    @contextlib.contextmanager
    def _contents(self, state: Any) -> Iterator["Contents"]:
        """A checkpoint to write in the block, for which every `Follower` hands over its part."""
        world = self.replica.world

        def gather(tensors: Mapping[str, Tensor]) -> Iterable[Tensor]:
            world.all_gather([*tensors])
            return map(self.replica.whole, tensors.values())

        frozen = {*base_weights(self.model)}
        yield attrs.evolve(Contents.of(self.model, state), frozen=frozen, gather=gather)
        world.all_gather(None)


class Follower(Checkpointer):
    """Writes nothing, but hands over its part of each tensor that the main process asks for."""

    def save_latest(self, state: Any) -> None:
        tensors = Contents.of(self.model, state).tensors
        while (names := self.replica.world.all_gather(None)[0]) is not None:
            for name in names:
                self.replica.whole(tensors[name])

    def save_best(self) -> None:
        self.save_latest(None)

    def finish(self) -> None:
        pass

    def whereabouts(self) -> str:
        return "The first process keeps the checkpoints."


def base_weights(model: Network) -> list[str]:
    """The names of the weights that are frozen beside an adapter, and so need saving only once."""
    if not any(adapter.lasting for adapter in model.spec.adapter):
        return []
    weights = model.named_parameters(remove_duplicate=False)
    frozen = {name for name, weight in weights if not weight.requires_grad}
    return [_plain(name) for name in model.state_dict() if name in frozen]


# Writing


@attrs.frozen
class Contents:
    """What one checkpoint holds. The `frozen` tensors may go into a file of their own."""

    tensors: Mapping[str, Tensor]
    texts: Mapping[str, str]
    frozen: Collection[str] = ()
    gather: Gather = lambda tensors: (tensor.detach() for tensor in tensors.values())

    @classmethod
    def of(cls, model: nn.Module, state: Any = None) -> Self:
        """A model's weights, and a tree of `state` whose other values go into the file's header."""
        extra: dict[str, Tensor] = {}
        texts = {_STATE: json.dumps(_flatten(state, extra))}
        weights = {_plain(name): tensor for name, tensor in model.state_dict().items()}
        return cls(weights | extra, texts)

    def write_base(self, path: Path) -> None:
        """Write the frozen tensors alone."""
        self._write(path, self.frozen, {})

    def write(self, path: Path, base: Path | None = None) -> None:
        """Write all but the frozen tensors that `base` has. One may have been frozen since."""
        elsewhere = Checkpoint(base).names.intersection(self.frozen) if base else set()
        self._write(path, [name for name in self.tensors if name not in elsewhere], self.texts)

    def _write(self, path: Path, names: Collection[str], texts: Mapping[str, str]) -> None:
        """Write a file whose header has the `texts`, and a checksum for each tensor and text."""
        # With the widest types first, every tensor is aligned.
        order = sorted(names, key=lambda name: (-self.tensors[name].element_size(), name))
        tensors, places, end = {name: self.tensors[name] for name in order}, {}, 0
        for name, tensor in tensors.items():
            start, end = end, end + tensor.numel() * tensor.element_size()
            form = {"dtype": _name_of(tensor.dtype), "shape": [*tensor.shape]}
            places[name] = form | {"data_offsets": [start, end]}

        def header() -> bytes:
            metadata = {**texts, "checksums": json.dumps(checksums)}
            return json.dumps({"__metadata__": metadata, **places}).encode()

        checksums = dict.fromkeys(names, 2**32) | {key: _checksum(texts[key]) for key in texts}
        room = 8 * math.ceil(len(header()) / 8)  # No checksum is longer than its stand-in.
        with path.open("wb") as file:
            file.seek(8 + room)
            for name, whole in zip(order, self.gather(tensors), strict=True):
                tensor = whole.cpu()
                checksums[name] = _checksum(tensor)
                file.write(_bytes(tensor))
            file.seek(0)
            file.write(struct.pack("<Q", room) + header().ljust(room))


def _plain(name: str) -> str:
    """A weight's name without the step that `torch.compile` adds when a user wraps a module."""
    return name.replace("_orig_mod.", "")


def _flatten(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """Turn a tree into JSON, with a tag on each container, and add its tensors to `tensors`."""
    if isinstance(tree, Tensor):
        name = f"{_STATE}{len(tensors)}"
        tensors[name] = tree
        return {"tensor": name}
    if isinstance(tree, Mapping):
        return {"dict": [[key, _flatten(value, tensors)] for key, value in tree.items()]}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": [_flatten(v, tensors) for v in tree]}
    return tree


def _name_of(dtype: torch.dtype) -> str:
    """The name of a type in safetensors. Most are a letter and the bits, as F32 and U8."""
    letter = str(dtype).removeprefix("torch.")[0].upper()
    return _OTHER_DTYPES.get(dtype, f"{letter}{8 * dtype.itemsize}")


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data


def _checksum(value: Tensor | str) -> int:
    if isinstance(value, str):
        return zlib.crc32(value.encode())
    return zlib.crc32(_bytes(value), _checksum(f"{value.dtype} {[*value.shape]}"))


# Reading


class Checkpoint:
    """Reads only what `Contents` wrote. A `base` has the weights that it left out."""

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
        self.checksums |= {name: base.checksums.get(name) for name, base in self._elsewhere.items()}

    def fill(
        self,
        model: nn.Module,
        width: str = "float32",
        *,
        spread: Callable[[Tensor, Tensor], Tensor] = lambda weight, whole: whole,
    ) -> None:
        """Load every weight of `model`, or say which one the file gets wrong.

        `spread` is that of the `Replica`, if the model is being trained.
        """
        own = model.state_dict()
        names = {name for name in self.names if not name.startswith(_STATE)}
        if strays := names ^ own.keys():
            name = min(strays)
            if name in names:
                raise LmloomError(f"{self.path} has a weight {name}, which this model does not")
            raise LmloomError(f"{self.path} lacks the weight {name}")
        fill_weights(model, lambda name: spread(own[name], self._tensor(name)), self.path, width)

    @property
    def weight_checksums(self) -> list[int]:
        return [value for name, value in self.checksums.items() if not name.startswith(_STATE)]

    def state(self, place: Callable[[Keys, Tensor], Tensor] = lambda _, tensor: tensor) -> Any:
        """The tree of state. Of each tensor in it, only what `place` makes of it is kept."""
        tree = json.loads(self._checked(_STATE, self.header.get(_STATE, "")))
        return _rebuild(tree, lambda keys, name: place(keys, self._tensor(name)).clone())

    def _tensor(self, name: str) -> Tensor:
        if name in self._elsewhere:
            return self._elsewhere[name]._tensor(name)
        with self._opened() as file:  # An open file keeps all that was read from it in memory.
            tensor: Tensor = self._checked(name, file.get_tensor(name))
            return tensor

    def _checked(self, name: str, value: Any) -> Any:
        if _checksum(value) != self.checksums.get(name):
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
    return [_checksum(tensor.detach().cpu()) for tensor in model.state_dict().values()]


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
