"""Reward models."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_rlhf.comparison import Comparison


@attrs.frozen(kw_only=True)
class RewardHead(lmloom.Head):
    """One number for each answer to a prompt, which are laid out as BOS prompt EOS answer EOS.

    One that has learned from conversations lays everything out in the model's chat template.
    """

    outputs, takes = "reward", "tokens"
    implies = {}  # noqa: RUF012

    chat: bool = lmloom.option(False, "It reads conversations. The training data decides that.")

    def fit(self, data: lmloom.ExampleData, examples: Sequence[lmloom.Example]) -> Self:
        return attrs.evolve(self, chat=self.chat or isinstance(examples[0], lmloom.Conversation))

    def texts(self, example: lmloom.Example) -> Sequence[str] | None:
        if isinstance(example, lmloom.Conversation):
            return ()
        texts, targets = len(example.texts), len(example.targets)
        fits = texts == 1 <= targets or (texts, targets) == (2, 0)
        return example.texts + example.targets if fits else None

    def rows(
        self, example: lmloom.Example, ids: list[list[int]], framing: lmloom.Framing
    ) -> Iterator[lmloom.Row]:
        if self.chat and not isinstance(example, lmloom.Conversation):
            asked, *answers = example.texts + example.targets
            example = answered([{"role": "user", "content": asked}], *answers)
        if isinstance(example, lmloom.Conversation):
            for own in attrs.evolve(framing, context=framing.context - 1).transcribe(example):
                row = [*own.ids, own.targets[-1]]
                place = len(row) - 1 if self.reads == "last" else 0
                yield lmloom.Row(row, [place], [0], own.prefix, own.cut)
            return
        tokenizer = framing.tokenizer
        space = max(framing.context - 2 - len(tokenizer.separator), 0)
        for prompt, answer, cut in framing.truncate(ids[0], ids[1:], space):
            row = [tokenizer.bos, *prompt, *tokenizer.separator, *answer, tokenizer.eos]
            place = len(row) - 1 if self.reads == "last" else 0
            yield lmloom.Row(row, [place], [0], len(prompt) + 2, cut)

    def law_spec(self) -> Mapping[str, Any]:
        room = {"model": {"context": 64}}  # for a chat template
        return {"objective": BradleyTerry(), **BradleyTerry().law_spec(), **room}


def answered(messages: Sequence[Mapping[str, Any]], *answers: str) -> lmloom.Conversation:
    return lmloom.Conversation.of(
        messages, [[{"role": "assistant", "content": a}] for a in answers]
    )


@attrs.frozen
class BradleyTerry(Comparison):
    """Trains a scalar head on any encoder to minimise -ln sigmoid(r(chosen) - r(rejected))."""

    outputs = ("reward",)
    implies = {  # noqa: RUF012
        "head": "reward",
        "model": {"tie": False, "bias": False},  # A bias would cancel.
        "task": "reward",
    }

    def rewards(self, model: lmloom.Network, batch: lmloom.Batch) -> Tensor:
        places = batch.scored_mask.int().argmax(1)
        rows = torch.arange(len(places), device=places.device)
        return model.logits(model.encode(batch)[rows, places])[:, 0]

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from super().conflicts(spec)
        if spec.projection.has_own_loss:
            yield "a reward is no distribution, so the projection would have no effect"


@attrs.frozen
class Rewarding(lmloom.Task):
    """Gives a reward model's `reward` for a prompt and an answer, with a tab between them.

    A text without one is an answer to no prompt. Beside the objective's figures, `eval` gets
    `longer_accuracy`: that of always choosing the answer with more characters. A tie counts half.
    """

    reader = "preferences"

    def metrics(self, spec: lmloom.Spec) -> Sequence[str]:
        return "loss", "accuracy"

    def predict(
        self, model: lmloom.Model, inputs: Sequence[str | tuple[str, ...]]
    ) -> list[dict[str, Any]]:
        if model.spec.head.outputs != "reward":
            raise lmloom.LmloomError(
                "this model writes answers, and gives no reward. Use `generate`."
            )
        pairs = (given.split("\t", 1) if isinstance(given, str) else given for given in inputs)
        examples = [lmloom.Example(("", *pair) if len(pair) == 1 else (*pair,)) for pair in pairs]
        return [{"reward": reward.item()} for reward in model.label_logits(examples)]

    def figures(
        self, model: lmloom.Model, examples: Sequence[lmloom.Example], log_probs: Sequence[Tensor]
    ) -> dict[str, Any]:
        lengths = (map(len, example.targets) for example in examples)
        return {"longer_accuracy": statistics.fmean((a > b) + (a == b) / 2 for a, b in lengths)}
