"""Where the rewards of reinforcement learning come from."""

import abc
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import attrs
from torch import Tensor

import lmloom
from lmloom_rlhf import maths
from lmloom_rlhf.reward_model import answered

Judge = Callable[..., Iterable[float]]


class Reward(lmloom.Part):
    """Any part of this kind will do; it need not import this class."""

    kind = "reward"

    @abc.abstractmethod
    def __call__(self, prompts: Sequence[str], answers: Sequence[str]) -> Iterable[float]:
        """A number for each answer. Higher is better.

        Any further parameter gets a list, with that field of each answer's record.
        """

    def vet(self, fields: Mapping[str, Any]) -> None:
        """Before training, raise `LmloomError` for a record whose answers it could not judge."""


@attrs.frozen
class Function(Reward):
    """A callable that was given as the reward. A run keeps its name alone."""

    name: str = lmloom.option("", "The callable's own.")
    function: Any = lmloom.learned(None)

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        return [cls(function=lambda _, answers: [sum(map(str.isalpha, text)) for text in answers])]

    def __call__(
        self, prompts: Sequence[str], answers: Sequence[str], **fields: Any
    ) -> Iterable[float]:
        if self.function is None:
            raise lmloom.LmloomError(
                f"the reward was the Python function {self.name}, which a run does not store. "
                "Pass it to `train` again."
            )
        return called(self.function, prompts, answers, fields)


@attrs.frozen
class Correct(Reward):
    """1 for an answer that matches a field of its record, and otherwise 0."""

    field: str = lmloom.option("answer", "Where the right answer is.")
    match: Literal["number", "text"] = lmloom.option(
        "number", "The boxed or last number of each, or the whole text but for case and spacing."
    )

    def __call__(
        self, prompts: Sequence[str], answers: Sequence[str], **fields: Any
    ) -> list[float]:
        rights = [*map(self._right, fields.get(self.field, [None]))]
        same = maths.agrees if self.match == "number" else _same_text
        return [float(same(right, answer)) for right, answer in zip(rights, answers, strict=True)]

    def vet(self, fields: Mapping[str, Any]) -> None:
        self._right(fields.get(self.field))

    def law_spec(self) -> Mapping[str, Any]:
        return {"data": {"type": _Sums, **{k: {"text": "."} for k in ("train", "validation")}}}

    def law_exemptions(self) -> Mapping[str, str]:
        return dict.fromkeys(("gradients", "learns"), "An untrained model is hardly ever right.")

    def _right(self, value: object) -> str:
        text = "" if value is None else str(value).strip()
        if not text:
            raise lmloom.LmloomError(
                f'the record has no {self.match} in "{self.field}". Name the field that has the '
                "right answer in objective.reward.field."
            )
        if self.match == "number" and not maths.is_readable(text):
            raise lmloom.LmloomError(
                f'the record has no number in "{self.field}", which is {text[-40:]!r}. '
                'To compare words, set objective.reward.match = "text".'
            )
        return text


def _same_text(right: str, answer: str) -> bool:
    return right.casefold() == answer.strip().casefold()


class _Sums(lmloom.ExampleData):
    outputs = "tokens"

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for a, b in ((1, 2), (10, 4), (3, 12), (2, 2)):
            yield lmloom.Example(f"{a}+{b}=", str(a + b), fields={"answer": a + b})


def called(
    reward: Judge, prompts: Sequence[str], answers: Sequence[str], fields: Mapping[str, Any]
) -> Iterable[float]:
    """With those of the `fields` that it has parameters for."""
    parameters = [*inspect.signature(reward).parameters.values()] if fields else []
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    names = [p.name for p in parameters]
    for p in parameters[2:]:
        if p.default is p.empty and p.kind != p.VAR_KEYWORD and p.name not in fields:
            raise lmloom.LmloomError(
                f'the reward takes "{p.name}", and the records have {", ".join(fields)}'
            )
    wanted = [k for k in fields if k in names[2:] or (takes_any and k not in (*names, "self"))]
    return reward(prompts, answers, **{key: fields[key] for key in wanted})


def as_reward(value: Any) -> Any:
    if callable(value) and not isinstance(value, lmloom.Part):
        return Function(name=getattr(value, "__name__", type(value).__name__), function=value)
    return value


def judge(model: lmloom.Model, label: str | None, too_long: str = "refuse") -> Judge:
    """A reward model's reward, or a classifier's probability of a label.

    `too_long` is that of the run which it judges. A classifier has windows, and need not cut.
    """
    if too_long == "cut" and model.spec.head.outputs == "labels":
        too_long = "refuse"
    labels, logits = model.spec.head.labels, functools.partial(_logits, model, too_long)
    if model.spec.head.outputs == "reward" and label is None:

        def rewards(
            prompts: Sequence[str], answers: Sequence[str], messages: Any = None
        ) -> list[float]:
            examples = _pairs(prompts, answers)
            if messages and getattr(model.spec.head, "chat", False):
                examples = [*map(answered, messages, answers)]
            return [reward.item() for reward in logits(examples)]

        return rewards
    if model.spec.head.outputs != "labels":
        raise lmloom.LmloomError(
            "objective.reward: expected a reward model, or a classifier with objective.label"
        )
    if (index := model.spec.head.index(label or "")) is None:
        raise lmloom.LmloomError(f"objective.label: expected one of {', '.join(labels)}")

    def probabilities(prompts: Sequence[str], answers: Sequence[str]) -> list[float]:
        examples = _pairs(prompts, answers)
        if not getattr(model.spec.data, "paired", False):
            examples = [lmloom.Example(("".join(pair.texts),)) for pair in examples]
        log_probs = map(model.spec.projection.log_probs, logits(examples))
        return [row[0, index].exp().item() for row in log_probs]

    return probabilities


def _logits(model: lmloom.Model, too_long: str, examples: list[lmloom.Example]) -> list[Tensor]:
    try:
        return model.label_logits(examples, too_long=too_long)
    except lmloom.LmloomError as error:
        raise lmloom.LmloomError(f"objective.reward cannot read an answer. {error}") from None


def _pairs(prompts: Sequence[str], answers: Sequence[str]) -> list[lmloom.Example]:
    return [lmloom.Example(pair) for pair in zip(prompts, answers, strict=True)]
