"""A model's weights among a family's tensors: where each lies, and how to read and write them."""

import collections
import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor

import lmloom
from lmloom_huggingface.configs import Architecture
from lmloom_huggingface.options import HEADS, KV_HEADS, SEGMENTS, Options, by_layer, explicit
from lmloom_huggingface.repository import Repository

TABLE = "encoder.positions.table.weight"
WEIGHTS = "model.safetensors"

# Buffers that are no weights, and heads that may have been left beside the model's own.
_IGNORED = re.compile(
    r"\.((attn|attention)\.bias|masked_bias|inv_freq|position_ids|token_type_ids)$"
    r"|(^|\.)(pooler|seq_relationship|classifier|pre_classifier|qa_outputs)\."
)
_NEVER = -1e9  # the logit of a mask that is no symbol of ours


class Place(NamedTuple):
    """The names of one tensor. Where several weights are stacked in it, ours is number `part`."""

    names: list[str]
    part: int = 0
    shares: tuple[int, ...] = (1,)  # of the rows, for each weight in the stack
    groups: int = 1  # of rows, each a stack of its own
    transposed: bool = False
    skipped: int = 0  # rows before ours

    def extract(self, tensor: Tensor) -> Tensor:
        stack = tensor.t() if self.transposed else tensor
        unit, rest = divmod(len(stack), self.groups * sum(self.shares))
        if rest:
            raise lmloom.LmloomError(f"its tensor {self.names[0]} does not fit its heads")
        parts = torch.split(
            stack.unflatten(0, (self.groups, -1)), [unit * n for n in self.shares], 1
        )
        return parts[self.part].flatten(0, 1)[self.skipped :]

    def stack(self, weights: Mapping[int, Tensor]) -> Tensor:
        """The inverse of `extract`, for all the parts."""
        parts = [weights[part].unflatten(0, (self.groups, -1)) for part in sorted(weights)]
        stack = torch.cat(parts, 1).flatten(0, 1)
        stack = F.pad(stack, (0, 0, self.skipped, 0)) if self.skipped else stack
        return (stack.t() if self.transposed else stack).contiguous()


class Places:
    """Gives the `Place` of each of our weights, by its name."""

    def __init__(self, architecture: Architecture, config: Mapping[str, Any]) -> None:
        self._family, self._head = architecture.family, architecture.head.names
        self._layers = [explicit(layer) for layer in by_layer(architecture.options_of(config))]
        self._first_position = architecture.first_position(config)

    def __getitem__(self, name: str) -> Place:
        family, (module, _, leaf) = self._family, name.rpartition(".")
        inside = re.fullmatch(r"encoder\.layers\.(\d+)\.(.*)", module)
        if inside and inside[2] in family.layer:
            return self._in_layer(int(inside[1]), inside[2], leaf)
        if module in family.trunk:
            skipped = self._first_position if name == TABLE else 0
            return Place([f"{family.prefix}{family.trunk[module]}.{leaf}"], skipped=skipped)
        if name in self._head:
            return Place(self._head[name].split())
        if module in self._head:
            return Place([f"{self._head[module]}.{leaf}"])
        raise lmloom.LmloomError(f"the family {family.model_type} has no name for {name}")

    def _in_layer(self, number: int, module: str, leaf: str) -> Place:
        family, layer = self._family, self._layers[number]
        theirs = family.layer[module]
        stacked = [ours for ours in family.layer if family.layer[ours] == theirs]
        names = [f"{family.prefix}{family.layers}.{number}.{theirs}.{leaf}"]
        place = Place(names, stacked.index(module), (1,) * len(stacked), 1, family.transposed)
        if "attention.query" not in stacked or len(stacked) == 1:
            return place
        queries = layer[HEADS] // layer[KV_HEADS]
        shares = tuple(queries if ours == "attention.query" else 1 for ours in stacked)
        return place._replace(shares=shares, groups=layer[KV_HEADS] if family.interleaved else 1)

    def their_tensors(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stacks: dict[str, dict[int, Tensor]] = collections.defaultdict(dict)
        places = {}
        for name, weight in weights.items():
            place = self[name]
            for theirs in place.names:
                stacks[theirs][place.part], places[theirs] = weight, place
        return {name: places[name].stack(parts) for name, parts in stacks.items()}


class Checkpoint:
    """A model's safetensors files, which are read a tensor at a time.

    Tensors have the names that transformers gives them today, with the family's prefix.
    """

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
        found = [name for name in names if name in self]
        if not found:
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
        if self._unused:
            name = min(self._unused)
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


def completed(model: lmloom.Model, options: Options) -> dict[str, Tensor]:
    """The weights that predict, with zeros for those that only the family has."""
    own = model.merged_weights()
    if "embedding.weight" not in own:  # The module works its table out.
        own["embedding.weight"] = cast(Tensor, model.embedding.weight)
    weights = {k: v.detach().float().cpu() for k, v in own.items() if not k.startswith("objective")}
    if options["encoder.positions.type"] == "learned":
        places = torch.arange(model.spec.model.context, device=model.device)
        table = model.get_submodule(TABLE.removesuffix(".weight"))
        weights[TABLE] = table(places).detach().float().cpu()
    if options[SEGMENTS]:
        weights.setdefault("encoder.segments.weight", torch.zeros(1, model.spec.encoder.width))
    if options["model.bias"] and model.spec.head.outputs != "none":
        weights.setdefault("head.bias", torch.zeros(model.spec.classes))
    biased = {
        r"encoder.*norm": options["encoder.norm_bias"],
        r".*attention\.(query|key|value)": options.get("encoder.attention.bias"),
        r".*attention\.output": options.get("encoder.attention.bias") is True,
        r".*feed_forward\.(up|gate|down)": options.get("encoder.feed_forward.bias"),
        r"head\.transform\.linear": options.get("head.transform_bias", True),
        r"head\.transform\.norm": options.get("head.norm_bias", True),
    }
    for name in list(weights):
        if any(has and re.fullmatch(rf"{module}\.weight", name) for module, has in biased.items()):
            weights.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(weights[name])))
    return weights


def with_mask(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the mask a row that is never predicted, as transformers has it among the symbols."""
    mask = weights.pop("mask_embedding.weight", None)
    if mask is None:
        return weights
    rows = {"embedding.weight": mask, "head.weight": mask, "head.bias": torch.tensor([_NEVER])}
    return weights | {k: torch.cat([weights[k], row]) for k, row in rows.items() if k in weights}


def narrowest(tensors: Collection[Tensor]) -> torch.dtype:
    """The smallest type that holds every value exactly."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(tensor.to(dtype).float().equal(tensor) for tensor in tensors):
            return dtype
    return torch.float32
