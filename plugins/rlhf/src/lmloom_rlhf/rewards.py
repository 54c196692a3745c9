"""Where the rewards of reinforcement learning come from."""

import abc
import functools
import inspect
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, Self

import attrs
from torch import Tensor

import lmloom
from lmloom_rlhf.preferences import answered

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
        same = agrees if self.match == "number" else _same_text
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
        if self.match == "number" and not is_readable(text):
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


# Whether an answer ends in the right number or formula.
#
# The result is found here, since math-verify's own search takes 1 from "1e3" and 2 from "2^{10}".
# math-verify then reads and compares whatever is more than a decimal.

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3})?"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*\}"  # Braces, up to four deep.
_COMMAND = (
    rf"\\[dt]?frac ?(?:{_GROUP}|\d) ?(?:{_GROUP}|\d)|\\sqrt(?:\[\d+\])?(?:{_GROUP}|\d)|\\pi\b"
)
_FACTOR = rf"(?:(?:{_DECIMAL})(?: ?(?:{_COMMAND}))*|(?:{_COMMAND})+)(?:\^(?:{_GROUP}|-?\d+))?"
_NUMBER = re.compile(rf"(?:(?<![\d)}}])-)?(?:\d+ \d+/\d+|{_FACTOR}(?: ?/ ?-?{_FACTOR})?)")
_BOXED = re.compile(rf"\\boxed ?({_GROUP})")
_WORD = re.compile(r"(?<![\\a-zA-Z])([a-zA-Z]{3}|[a-zA-Z]{2}\s)|####|: |\n")
_SECONDS = 5  # for math-verify, as a power can take for ever


def is_readable(right: str) -> bool:
    result = _result(right, formula=True)
    return _decimal(result) is not None or bool(result and _parsed(result))


def agrees(right: str, answer: str) -> bool:
    """Where the right answer is one number, a sum that is left undone is not that number."""
    expected = _result(right, formula=True)
    found = _result(answer, formula=not _NUMBER.fullmatch(expected))
    if None not in (decimals := (_decimal(expected), _decimal(found))):
        return decimals[0] == decimals[1]
    if not found:
        return False
    import math_verify

    return bool(math_verify.verify(_parsed(expected), _parsed(found), timeout_seconds=_timeout()))


def _result(text: str, *, formula: bool) -> str:
    """What is boxed, or else a `formula` that stands alone or in dollars, or the last number."""
    text = re.sub(r"\\[!$]|(?<=\d)\{(?=,\})|(?<=\{,)\}", "", text).replace("−", "-")
    if boxed := _BOXED.findall(text):
        return str(boxed[-1][1:-1].strip())
    in_dollars = re.findall(r"\$([^$]+)\$(?!\d)", text)[-1:]
    for candidate in [text, *in_dollars] if formula else []:
        value: str = candidate.rpartition("=")[2].strip("$ \n").removesuffix(".")
        has_unit = re.fullmatch(rf"-?{_DECIMAL} ?(%|°| [a-zA-Z]+)", value)
        if re.search(r"[\d\\]", value) and not (_WORD.search(candidate.strip()) or has_unit):
            return value
    return str(["", *_NUMBER.findall(text)][-1])


def _decimal(result: str) -> Decimal | None:
    return Decimal(result.replace(",", "")) if re.fullmatch(f"-?{_DECIMAL}", result) else None


@functools.lru_cache(maxsize=4096)
def _parsed(result: str) -> list[Any]:
    import math_verify

    if (decimal := _decimal(result)) is not None:
        result = f"{decimal:f}"
    latex = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", result)
    latex = re.sub(r"\^(-?\d+)", r"^{\1}", latex)
    how = [math_verify.LatexExtractionConfig()]
    return list(math_verify.parse(f"${latex}$", how, "no_fallback", "first_match", _timeout()))


def _timeout() -> int | None:
    """Its clock is a signal, which only the main thread of a POSIX process can take."""
    is_main = threading.current_thread() is threading.main_thread()
    return _SECONDS if is_main and os.name == "posix" else None
