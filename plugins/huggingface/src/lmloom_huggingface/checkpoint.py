"""A model's safetensors files, read a tensor at a time."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

import lmloom
from lmloom_huggingface.configs import Architecture
from lmloom_huggingface.repository import Repository

WEIGHTS = "model.safetensors"

# Buffers that are no weights, and heads that may have been left beside the model's own.
_IGNORED = re.compile(
    r"\.((attn|attention)\.bias|masked_bias|inv_freq|position_ids|token_type_ids)$"
    r"|(^|\.)(pooler|seq_relationship|classifier|pre_classifier|qa_outputs)\."
)


class Checkpoint:
    """Knows tensors by the names that transformers gives them today, with the family's prefix."""

    def __init__(self, repository: Repository, architecture: Architecture) -> None:
        self._stored: dict[str, tuple[Path, str]] = {}
        family, head = architecture.family, architecture.head
        heads = tuple(names.partition(".")[0] + "." for names in head.names.values())
        for path in _files(repository):
            with _opened(path) as file:
                for stored in file.keys():  # noqa: SIM118
                    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", stored))
                    whole = name.startswith((family.prefix, *heads))
                    self._stored[name if whole else family.prefix + name] = path, stored
        self._unused = {name for name in self._stored if not _IGNORED.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, names: list[str]) -> Tensor:
        """The tensor that has any of these names."""
        if not (found := [name for name in names if name in self]):
            raise lmloom.LmloomError(f"its files lack the tensor {names[-1]}")
        self._unused -= set(found)
        path, stored = self._stored[found[0]]
        with _opened(path) as file:  # An open file keeps all that was read from it in memory.
            tensor: Tensor = file.get_tensor(stored)
            return tensor

    def share(self, name: str, twin: str) -> None:
        """Of two tied tensors, either may be the one that was saved."""
        if name not in self and twin in self:
            self._stored[name] = self._stored[twin]
            self._unused.discard(twin)

    def refuse_leftovers(self) -> None:
        for name in sorted(self._unused)[:1]:
            raise lmloom.LmloomError(
                f"its files have a tensor {self._stored[name][1]}, which config.json has no use for"
            )


def _files(repository: Repository) -> list[Path]:
    if repository.json("adapter_config.json"):
        raise lmloom.LmloomError(
            "its adapter_config.json describes an adapter, which is not implemented. "
            "Merge the adapter into the weights first."
        )
    if path := repository.find(WEIGHTS):
        return [path]
    if shards := repository.json(f"{WEIGHTS}.index.json").get("weight_map"):
        return [repository.require(Path(name).name) for name in sorted(set(shards.values()))]
    raise repository.lacks(f"{WEIGHTS} (a pickle, such as pytorch_model.bin, is never opened)")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise lmloom.LmloomError(f"{path.name} is damaged: {error}") from None
