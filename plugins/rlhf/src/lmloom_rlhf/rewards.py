"""Where PPO's rewards come from."""

import abc
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import attrs
from torch import Tensor

import lmloom

Judge = Callable[[Sequence[str], Sequence[str]], Iterable[float]]


class Reward(lmloom.Part):
    """Any part of this kind will do; it need not import this class."""

    kind = "reward"

    @abc.abstractmethod
    def __call__(self, prompts: Sequence[str], answers: Sequence[str]) -> Iterable[float]:
        """A number for each answer. Higher is better."""


@attrs.frozen
class Function(Reward):
    """A callable that was given as PPO's reward. A run keeps its name alone."""

    name: str = lmloom.option("", "The callable's own.")
    function: Any = lmloom.learned(None)

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        return [cls(function=lambda _, answers: [sum(map(str.isalpha, each)) for each in answers])]

    def __call__(self, prompts: Sequence[str], answers: Sequence[str]) -> Iterable[float]:
        if self.function is None:
            raise lmloom.LmloomError(
                f"the reward was the Python function {self.name}, which a run does not store. "
                "Pass it to `train` again."
            )
        rewards: Iterable[float] = self.function(prompts, answers)
        return rewards


def as_reward(value: Any) -> Any:
    if callable(value) and not isinstance(value, lmloom.Part):
        return Function(name=getattr(value, "__name__", type(value).__name__), function=value)
    return value


def judge(model: lmloom.Model, label: str | None) -> Judge:
    """A reward model's reward, or a classifier's probability of a label."""
    labels, logits = model.spec.head.labels, _Hushed(model)
    if model.spec.head.outputs == "reward" and label is None:
        return lambda *texts: [z.item() for z in logits(_pairs(*texts))]
    if model.spec.head.outputs != "labels":
        raise lmloom.LmloomError(
            "objective.reward: expected a reward model, or a classifier with objective.label"
        )
    if (index := model.spec.head.index(label or "")) is None:
        raise lmloom.LmloomError(f"objective.label: expected one of {', '.join(labels)}")

    def probabilities(prompts: Sequence[str], answers: Sequence[str]) -> list[float]:
        examples = _pairs(prompts, answers)
        if not getattr(model.spec.data, "paired", False):
            examples = [lmloom.Example(("".join(each.texts),)) for each in examples]
        log_probs = map(model.spec.projection.log_probs, logits(examples))
        return [each[0, index].exp().item() for each in log_probs]

    return probabilities


@attrs.define
class _Hushed:
    """A model's `label_logits`, which warns of texts that it cuts once, and not at every step."""

    model: lmloom.Model
    warned: bool = False

    def __call__(self, examples: list[lmloom.Example]) -> list[Tensor]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            logits = self.model.label_logits(examples)
        if caught and not self.warned:
            self.warned = True
            warnings.warn(f"objective.reward: {caught[0].message}", stacklevel=1)
        return logits


def _pairs(prompts: Sequence[str], answers: Sequence[str]) -> list[lmloom.Example]:
    return [lmloom.Example(pair) for pair in zip(prompts, answers, strict=True)]
