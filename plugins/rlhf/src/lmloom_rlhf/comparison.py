"""What a reward model and DPO share: p(chosen over rejected) = sigmoid(the margin between them)."""

import abc
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch.nn.functional as F
from torch import Tensor

import lmloom
from lmloom_rlhf.policy import idle_regularizers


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
