"""What PPO and GRPO share: the model answers prompts, and a reward judges the answers."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_rlhf.policy import FULL_PRECISION, Reference, idle_regularizers, spread, unfit_policy
from lmloom_rlhf.rewards import Function, Judge, Reward, as_reward, called, judge
from lmloom_rlhf.rollouts import Rollouts, ending_of, log_probs_at, prompts_of, sample

_SAMPLES = 4  # answers shown with the held-out figures

Outcome = tuple[Rollouts, Tensor, Tensor]
"""Answers, their rewards, and each token's ln(p / p_start) as [answers, time]."""


@attrs.frozen
class Reinforcement(lmloom.Objective):
    answers = None
    implies = FULL_PRECISION

    reward: lmloom.ModelName | Callable[..., Any] | Reward = attrs.field(
        converter=as_reward,
        metadata={"help": "A reward model, a classifier, or a part; in Python, any callable."},
    )
    label: str | None = lmloom.option(
        None, "A classifier's label, whose probability is the reward."
    )
    beta: float = lmloom.option(0.05, "The price of a nat of KL.", at_least=0)
    max_tokens: int = lmloom.option(32, "The longest answer.", at_least=1)
    clip: float = lmloom.option(0.2, "How far from 1 a probability ratio still gains.", above=0)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.reward, str) and (self.label or not callable(self.reward)):
            raise ValueError("reward is a model, with a label if it has any, or else a part")

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from (*super().conflicts(spec), *idle_regularizers(spec), *unfit_policy(spec))
        if spec.data and spec.data.stream:
            yield 'it needs separate prompts: data.stream = false, with documents = "line"'
        if self._room(spec) < 1:
            yield f"max_tokens = {self.max_tokens} leaves no room for a prompt in model.context"

    @property
    def answer_tokens(self) -> int:
        return self.max_tokens

    def vet(self, examples: Iterable[lmloom.Example]) -> None:
        if not hasattr(self.reward, "vet"):
            return
        for example in examples:
            try:
                self.reward.vet(example.fields)
            except lmloom.LmloomError as error:
                raise lmloom.LmloomError(f"{example.place(0)}: {error}") from None

    def set_up(self, model: lmloom.Network) -> None:
        """A model that judges is tried on the longest prompt, which it might refuse later."""
        reward, data = self._others(model)[1], model.spec.data
        if isinstance(self.reward, str) and data and data.too_long != "truncate":
            ids = model.tokenizer.encode(_longest_prompt(data)) or model.tokenizer.encode(".")
            ids = ids[-min(self._room(model.spec), data.max_length or len(ids)) :]
            answer = itertools.islice(itertools.cycle(ids), self.max_tokens)
            reward([model.tokenizer.decode(ids)], [model.tokenizer.decode([*answer])])

    def write(
        self,
        model: lmloom.Network,
        prompts: list[list[int]],
        ending: int | None,
        generator: torch.Generator | None,
    ) -> Rollouts:
        """Equally many answers to each prompt, side by side. Only validation has a `generator`."""
        return sample(model, prompts, self.max_tokens, generator, ending=ending)

    def log_ratios(self, model: lmloom.Network, rollouts: Rollouts) -> Tensor:
        with self._others(model)[0].of(model) as start:
            theirs = log_probs_at(start, rollouts.batch, rollouts.temperature)
        return rollouts.log_probs - spread(rollouts.batch, theirs)

    def surrogate(self, ratios: Tensor, gains: Tensor) -> Tensor:
        """What a token gains, which stops growing once its ratio is `clip` away from 1."""
        return torch.minimum(ratios * gains, ratios.clamp(1 - self.clip, 1 + self.clip) * gains)

    def explore_and_report(self, model: lmloom.Network, batch: lmloom.Batch) -> Outcome:
        outcome = self._explore(model, batch, None)
        for name, mean in _means(_sums(*outcome)).items():
            lmloom.report(name, torch.as_tensor(mean))
        return outcome

    def measure(self, model: lmloom.Network, batch: lmloom.Batch) -> dict[str, Any]:
        """The random numbers depend on the prompts alone, so that checkpoints compare fairly."""
        if not prompts_of(model, batch, self._room(model.spec)):
            return {}
        generator = torch.Generator(model.device).manual_seed(int(batch.extras["owner"][0]))
        rollouts, *outcome = self._explore(model, batch, generator)
        samples = list(zip(rollouts.prompts, rollouts.answers, strict=True))
        return _sums(rollouts, *outcome) | {"samples": samples[:_SAMPLES]}

    def figure_directions(self) -> Mapping[str, str]:
        return {**super().figure_directions(), "reward": "higher", "kl": "lower"}

    def figures(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        means = _means(totals)
        return {
            "prompts": round(totals["answers"]),
            **means,
            "loss": self.beta * means["kl"] - means["reward"],
            "samples": [{"prompt": p, "answer": a} for p, a in totals["samples"][:_SAMPLES]],
        }

    def _explore(
        self, model: lmloom.Network, batch: lmloom.Batch, generator: torch.Generator | None
    ) -> Outcome:
        prompts = prompts_of(model, batch, self._room(model.spec))
        rollouts = self.write(model, prompts, ending_of(batch), generator)
        copies = len(rollouts.answers) // len(prompts)
        examples = [example for example in batch.examples[:: batch.group] for _ in range(copies)]
        names = dict.fromkeys(name for example in examples for name in example.fields)
        fields: dict[str, list[Any]] = {n: [x.fields.get(n) for x in examples] for n in names}
        if asked := [[*x.prompt] for x in examples if isinstance(x, lmloom.Conversation)]:
            last = [messages[-1]["content"] for messages in asked]
            rollouts, fields["messages"] = attrs.evolve(rollouts, prompts=last), asked
        rewards = _rewards(self._others(model)[1], rollouts, fields)
        return (
            rollouts,
            torch.tensor(rewards).to(rollouts.log_probs),
            self.log_ratios(model, rollouts),
        )

    def _others(self, model: lmloom.Network) -> tuple[Reference, Judge]:
        """The starting model and the reward, which last as long as `model` does."""
        if model not in self._companions:
            reward = self.reward
            if isinstance(reward, str):
                too_long = model.spec.data.too_long if model.spec.data else "refuse"
                loaded = lmloom.load(reward, device="cpu").to(model.device)
                reward = judge(loaded, self.label, too_long)
            self._companions[model] = Reference(model), reward
        return self._companions[model]

    @functools.cached_property
    def _companions(self) -> weakref.WeakKeyDictionary[lmloom.Network, tuple[Reference, Judge]]:
        return weakref.WeakKeyDictionary()

    def _room(self, spec: lmloom.Spec) -> int:
        return spec.model.context - self.max_tokens - spec.model.end_prompt

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        return [cls(reward=reward, max_tokens=4) for reward in Function.law_examples()]

    def law_spec(self) -> Mapping[str, Any]:
        return {"data": {"stream": False, "too_long": "cut"}}

    def law_exemptions(self) -> Mapping[str, str]:
        return {"empty": "A prompt has nothing to score until the model has answered it."}


def _longest_prompt(data: lmloom.Data) -> str:
    sources = data.train.sources()
    if isinstance(data, lmloom.ExampleData):
        return max((example.texts[0] for example in data.examples(sources)), key=len, default="")
    return max(map("".join, data.read(sources)), key=len, default="")


def _rewards(reward: Judge, rollouts: Rollouts, fields: Mapping[str, Any]) -> list[float]:
    prompts, answers = rollouts.prompts, rollouts.answers
    rewards = [float(value) for value in called(reward, prompts, answers, fields)]
    if len(rewards) != len(answers):
        raise lmloom.LmloomError(
            f"the reward gave {len(rewards)} numbers for {len(answers)} answers"
        )
    for value, prompt, answer in zip(rewards, prompts, answers, strict=True):
        if not math.isfinite(value):
            raise lmloom.LmloomError(
                f"the reward is {value} for the answer {answer[:60]!r} to {prompt[-60:]!r}. "
                "The run's last checkpoint is as it was."
            )
    return rewards


def _sums(rollouts: Rollouts, rewards: Tensor, log_ratios: Tensor) -> dict[str, Any]:
    return {
        "answers": len(rewards),
        "reward": rewards.sum(),
        "kl": log_ratios.sum(),
        "length": rollouts.batch.scored_mask.sum(),
        "ended": rollouts.ended,
        "entropy": rollouts.entropy,
    }


def _means(sums: Mapping[str, Any]) -> dict[str, Any]:
    """The entropy is per token, and the others per answer."""
    means = {name: sums[name] / sums["answers"] for name in ("reward", "kl", "length", "ended")}
    return means | {"entropy": sums["entropy"] / sums["length"]}
