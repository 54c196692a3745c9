"""The plainest part of each kind, to surround the one under test. Only lmloom-data is needed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lmloom
from lmloom._interfaces.source import Files

TEXT = "the dog barks\nthe cat purrs\nthe owl hoots\nthe bee hums\n" * 4
CONTEXT = 16


class Bare(lmloom.Preset):
    def fill(self, corpus: lmloom.Statistics, given: Mapping[str, Any]) -> dict[str, Any]:
        return {}


class Whole(lmloom.Data):
    def read(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Document]:
        return (source.blocks() for source in sources)


ANIMALS = ("bee", "cat", "dog", "owl")


class Labelled(lmloom.ExampleData):
    """Each line has the label of its animal."""

    outputs = "labels"

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for _, animal, sound in map(str.split, TEXT.splitlines()):
            # The animal stands at both ends, since a head may read the first token or the last.
            yield lmloom.Example((f"{animal} {sound} {animal}",), (animal,))


class Tagged(lmloom.ExampleData):
    """The animal and its sound have the tag of the animal."""

    outputs = "tags"

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for _, animal, sound in map(str.split, TEXT.splitlines()):
            yield lmloom.Example((animal, sound), (animal, animal))


class Numbered(Labelled):
    """The same with the labels 0 to 3, which a head may take for classes or for quantities."""

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for each in super().examples(sources):
            yield attrs.evolve(each, targets=str(ANIMALS.index(each.targets[0])))


class NumberedWords(Tagged):
    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for each in super().examples(sources):
            yield attrs.evolve(each, targets=[str(ANIMALS.index(tag)) for tag in each.targets])


class Answered(lmloom.ExampleData):
    """Each animal is answered with its sound."""

    outputs = "tokens"

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        return (lmloom.Example(line[4:7], line[7:]) for line in TEXT.splitlines())


class Lines(lmloom.Data):
    """Documents of several lengths."""

    def read(self, sources: Sequence[lmloom.Source]) -> Iterator[str]:
        return (line[n % 7 :] for n, line in enumerate(TEXT.splitlines()))


def data_of(reader: type, **options: Any) -> dict[str, Any]:
    files = dict.fromkeys(("train", "validation"), Files(texts=(TEXT,)))
    return {"data": {"type": reader, **files, **options}}


class ASCII(lmloom.Tokenizer):
    vocabulary = tuple(bytes([code]) for code in range(128))

    def tokenize(self, text: str) -> Sequence[int]:
        return text.encode("ascii")


@attrs.frozen
class Table(lmloom.Embedding):
    """A learned vector for each symbol, as wide as the encoder unless it has a `width`."""

    width: int | None = None

    def own_width(self, vocab_size: int) -> int | None:
        return self.width

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        table = nn.Embedding(blueprint.vocab_size, blueprint.width)
        nn.init.normal_(table.weight, std=0.15 if blueprint.tied else 0.3)
        return table


@attrs.frozen(kw_only=True)
class Symbols(lmloom.Head):
    """Predicts the next token of running text, or of an answer."""

    outputs = takes = "tokens"
    judges = pooled = False
    implies = {}  # noqa: RUF012

    def texts(self, example: lmloom.Example) -> Sequence[str]:
        return example.texts + example.targets

    def rows(
        self, example: lmloom.Example, ids: list[list[int]], framing: lmloom.Framing
    ) -> Iterator[lmloom.Row]:
        for prompt, answer, cut in framing.truncate(ids[0], ids[1:], framing.context):
            row = [framing.tokenizer.bos, *prompt, *answer[:-1]]
            yield lmloom.Row(row, range(len(prompt), len(row)), answer, len(prompt) + 1, cut)

    def size(self, vocab_size: int) -> int:
        return vocab_size

    def initialise(self, matrix: Tensor) -> None:
        nn.init.zeros_(matrix)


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


def stand_ins() -> dict[str, Any]:
    """A whole spec. Its parts are objects, under `type` so that other keys can change them."""
    parts = {
        "preset": Bare(),
        "data": Whole(train=Files.parse({"text": TEXT}), validation=Files.parse({"text": TEXT})),
        "tokenizer": ASCII(),
        "encoder": Neighbours(),
        "head": Symbols(),
        "projection": Exponential(),
        "objective": NextToken(),
        "optimizer": Adaptive(),
    }
    return {key: {"type": part} for key, part in parts.items()} | {
        "model": {"context": CONTEXT, "embedding": Table()},
        "train": {"steps": 4, "batch_size": 8, "device": "cpu"},
    }
