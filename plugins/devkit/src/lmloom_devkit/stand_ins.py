"""The plain parts that surround the one under test, and the spec that holds them all.

Other plugins' parts are named with their plugin, so that no preference in registry.toml applies.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom
from lmloom_devkit.laws import options_of

TEXT = "the dog barks\nthe cat purrs\nthe owl hoots\nthe bee hums\n" * 4
CONTEXT = 16
NEXT_TOKEN = {"head": "objectives:tokens"}
_NUMBERS = {"bee": "0", "cat": "1", "dog": "2", "owl": "3"}  # They do as classes and as quantities.


class Bare(lmloom.Preset):
    def fill(self, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
        return {}


class Whole(lmloom.Data):
    def read(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Document]:
        return (source.blocks() for source in sources)


class Lines(lmloom.Data):
    """Documents of several lengths."""

    def read(self, sources: Sequence[lmloom.Source]) -> Iterator[str]:
        return (line[n % 7 :] for n, line in enumerate(TEXT.splitlines()))


class Labelled(lmloom.ExampleData):
    """Each line has the number of its animal."""

    outputs = "labels"

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for _, animal, sound in map(str.split, TEXT.splitlines()):
            # The animal stands at both ends, since a head may read the first token or the last.
            yield lmloom.Example(f"{animal} {sound} {animal}", _NUMBERS[animal])


class Tagged(lmloom.ExampleData):
    """The animal and its sound have the number of the animal."""

    outputs = "tags"

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for _, animal, sound in map(str.split, TEXT.splitlines()):
            yield lmloom.Example((animal, sound), (_NUMBERS[animal], _NUMBERS[animal]))


class Answered(lmloom.ExampleData):
    """Each animal is answered with its sound."""

    outputs = "tokens"

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        return (lmloom.Example(line[4:7], line[7:]) for line in TEXT.splitlines())


class ASCII(lmloom.Tokenizer):
    vocabulary = tuple(bytes([code]) for code in range(128))

    def tokenize(self, text: str) -> Sequence[int]:
        return text.encode("ascii")


@attrs.frozen
class Neighbours(lmloom.Encoder):
    """Sees each input with the one before it, and the one after where its direction allows.

    A bidirectional one also sees the whole row, which a head may read at any one position.
    """

    width: int = 16
    direction: Literal["causal", "prefix", "bidirectional"] = "causal"
    sites: tuple[str, ...] = ("hidden",)
    recurrent: bool = False  # It has no state even so, which is all that a loader needs.

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return Glance(self, blueprint)


class Glance(nn.Module):
    def __init__(self, options: Neighbours, blueprint: lmloom.Blueprint) -> None:
        super().__init__()
        self.direction = options.direction
        self.mix = nn.Linear(3 * options.width, options.width)
        self.sites = nn.ModuleList(blueprint.site(name, options.width) for name in options.sites)

    def forward(self, x: Tensor, layout: lmloom.Layout, state: None) -> tuple[Tensor, None]:
        padded = F.pad(x if layout.real is None else x * layout.real[..., None], (0, 0, 1, 1))
        if self.direction == "bidirectional":
            ahead = padded[:, 2:] + padded.sum(1, keepdim=True) / CONTEXT
        elif self.direction == "prefix" and layout.prefix is not None:
            following = torch.arange(1, x.shape[1] + 1, device=x.device)
            ahead = padded[:, 2:] * (following < layout.prefix[:, None])[..., None]
        else:
            ahead = torch.zeros_like(x)
        x = self.mix(torch.cat([padded[:, :-2], x, ahead], -1)).tanh()
        for site in self.sites:
            x = site(x, layout)
        return x, None


class Exponential(lmloom.Projection):
    def log_probs(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)


@attrs.frozen
class NextToken(lmloom.Objective):
    """It lets a bidirectional encoder cheat, since no law asks what an encoder has learned."""

    outputs: tuple[str, ...] = ("tokens",)

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        return model.loss(batch.pick(model.encode(batch)), batch.pick(batch.targets))

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        return ()


@attrs.frozen
class Adaptive(lmloom.Optimizer):
    lr: float = 1e-3

    def build(self, weights: Sequence[lmloom.Weight]) -> torch.optim.Optimizer:
        return torch.optim.Adam([weight.parameter for weight in weights], lr=self.lr)


def data_of(reader: type, **options: Any) -> dict[str, Any]:
    files = dict.fromkeys(("train", "validation"), lmloom.Files.parse({"text": TEXT}))
    return {"data": {"type": reader, **files, **options}}


def stand_ins(*changes: Mapping[str, Any], implied: Mapping[str, Any]) -> dict[str, Any]:
    """Make a whole spec of stand-ins with some `changes`, among which are the `implied` tables.

    An implied table replaces the stand-in if it names a part, or else sets those options that the
    stand-in has. Data with examples implies its own head.
    """
    plain = data_of(Whole) | {
        "preset": Bare(),
        "tokenizer": {"type": ASCII},
        "model": {"context": CONTEXT, "embedding": "embeddings:learned"},
        "encoder": {"type": Neighbours},
        "projection": {"type": Exponential},
        "objective": {"type": NextToken},
        "optimizer": {"type": Adaptive},
        "train": {"batch_size": 8, "device": "cpu", "compile": False},
    }
    spec: dict[str, Any] = functools.reduce(_overlaid, changes, plain)
    data = spec["data"]
    reader = data.get("type") if isinstance(data, Mapping) else data
    if isinstance(reader, str):
        reader = lmloom.get("data", reader)
    has_examples = reader and reader.has_examples
    if isinstance(data, Mapping):  # The few texts recur, and may not fit.
        cut = {"too_long": "cut"} if has_examples else {}
        spec["data"] = {"held_out_copies": "keep", **cut, **data}
    if not has_examples and "head" not in implied:
        spec = _overlaid(NEXT_TOKEN, spec)
    for key in implied.keys() & spec.keys():
        table = spec[key]
        cls = table.get("type") if isinstance(table, Mapping) else None
        if isinstance(cls, type):  # As an object, it takes no more keys from what is implied.
            fields = options_of(cls)
            spec[key] = cls(**{fields[name].alias: table[name] for name in fields if name in table})
    return spec


def _overlaid(lower: Any, upper: Any) -> Any:
    """Merge tables key by key. A table that names a part replaces one that does too."""
    if isinstance(lower, lmloom.Part | type | str):
        lower = {"type": lower}
    if not (isinstance(lower, Mapping) and isinstance(upper, Mapping)):
        return upper
    if "type" in lower and ("type" in upper or "from" in upper):
        return upper
    return {**lower, **{key: _overlaid(lower.get(key), value) for key, value in upper.items()}}
