"""Reward models and DPO. In both, p(chosen over rejected) = sigmoid(the margin between them)."""

import abc
import math
import statistics
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import lmloom
from lmloom_rlhf.policy import (
    FULL_PRECISION,
    Reference,
    idle_regularizers,
    spread,
    unfit_policy,
    without_noise,
)

_GROUP = 256  # examples between two moves of the progress bar

_REFERENCES = weakref.WeakKeyDictionary[lmloom.Network, Reference]()
_IN_TRAINING = weakref.WeakSet[lmloom.Network]()


@attrs.frozen
class Comparison(lmloom.Objective):
    answers = 2

    @abc.abstractmethod
    def rewards(self, model: lmloom.Network, batch: lmloom.Batch) -> Tensor:
        """One for each row. A chosen answer's row comes just before the rejected one's."""

    def margins(self, model: lmloom.Network, batch: lmloom.Batch) -> Tensor:
        rewards, chosen = self.rewards(model, batch), batch.rows(slice(None, None, 2))
        return (rewards[::2] - rewards[1::2]).index_select(0, chosen.scored_rows())

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        if len(margins := self.margins(model, batch)):
            lmloom.report("margin", margins.mean())
            lmloom.report("accuracy", _wins(margins).mean())
        return lmloom.Loss(-F.logsigmoid(margins).sum(), len(margins))

    def measure(self, model: lmloom.Network, batch: lmloom.Batch) -> dict[str, Any]:
        margins = self.margins(model, batch)
        sums = {"nats": -F.logsigmoid(margins), "margin": margins, "wins": _wins(margins)}
        return {name: values.sum() for name, values in sums.items()} | {"pairs": len(margins)}

    def figure_directions(self) -> Mapping[str, str]:
        return {**super().figure_directions(), "accuracy": "higher", "margin": "higher"}

    def figures(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        pairs = totals["pairs"]
        accuracy = totals["wins"] / pairs
        return {
            "accuracy": accuracy,
            "standard_error": math.sqrt(accuracy * (1 - accuracy) / pairs),
            "margin": totals["margin"] / pairs,
            "loss": totals["nats"] / pairs,
        }

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from super().conflicts(spec)
        yield from idle_regularizers(spec)

    def law_spec(self) -> Mapping[str, Any]:
        return {"data": {"type": _Sounds, **{k: {"text": "."} for k in ("train", "validation")}}}


def _wins(margins: Tensor) -> Tensor:
    """A tie is half of one."""
    return (margins.sign() + 1) / 2


class _Sounds(lmloom.ExampleData):
    outputs, answers = "tokens", 2

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        yield lmloom.Example(("dog",), (" barks", " hums"))
        yield lmloom.Example(("the owl",), (" hoots", " is"))
        yield lmloom.Example(("a",), (" cat purrs", " bee"))


@attrs.frozen
class DPO(Comparison):
    """The Bradley-Terry loss on the implicit reward, beta ln(p(answer) / p_start(answer)).

    In training, the starting model scores each answer once and is then let go. Dropout stays off,
    so the loss starts at ln 2.
    """

    implies = {"task": "reward", **FULL_PRECISION}  # noqa: RUF012

    beta: float = lmloom.option(0.1, "Higher stays nearer to the starting model.", above=0)

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from super().conflicts(spec)
        yield from unfit_policy(spec)

    def set_up(self, model: lmloom.Network) -> None:
        _IN_TRAINING.add(model)

    def annotate(
        self, model: lmloom.Network, examples: Sequence[lmloom.Example]
    ) -> Iterator[Tensor]:
        if model not in _REFERENCES:
            _REFERENCES[model] = Reference(model)
        for first in range(0, len(examples), _GROUP):
            group = examples[first : first + _GROUP]
            with _REFERENCES[model].of(model) as start:
                found = start.answer_log_probs(group)
            for example, log_probs in zip(group, found, strict=True):
                if not log_probs.isfinite().all():
                    raise lmloom.LmloomError(
                        f"{example.place()}: the starting model gives an answer probability 0"
                    )
                yield log_probs

    def rewards(self, model: lmloom.Network, batch: lmloom.Batch) -> Tensor:
        if model in _IN_TRAINING:  # Its examples have all been annotated by now.
            _IN_TRAINING.remove(model)
            _REFERENCES.pop(model, None)
        with without_noise(model):
            log_probs = self.token_log_probs(model, batch)
        return self.beta * (spread(batch, log_probs) - batch.extras["notes"]).sum(1)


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
