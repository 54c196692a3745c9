"""Proximal policy optimisation."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import attrs
import torch
from torch import Tensor, nn

import lmloom
from lmloom_rlhf.policy import (
    FULL_PRECISION,
    idle_regularizers,
    reference,
    spread,
    unfit_policy,
    without_noise,
)
from lmloom_rlhf.rewards import Function, Judge, Reward, as_reward, judge
from lmloom_rlhf.rollouts import Rollouts, prompts_of, sample

_SAMPLES = 4  # answers shown with the held-out figures


@attrs.frozen
class PPO(lmloom.Objective):
    """Maximises the reward of the model's own answers, less beta times the KL from where it began.

    Each step answers a batch of prompts, and then takes `epochs` times `minibatches` updates.
    Dropout stays off, so answers come from the distribution that scores them.
    """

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
    epochs: int = lmloom.option(2, "Passes over each step's answers.", at_least=1)
    minibatches: int = lmloom.option(1, "Updates in each pass.", at_least=1)
    clip: float = lmloom.option(0.2, "How far from 1 a probability ratio still gains.", above=0)
    gae_lambda: float = lmloom.option(
        0.95, "0 trusts the value head, and 1 the rewards alone.", at_least=0, at_most=1
    )
    value_weight: float = lmloom.option(0.1, "Of the value head's squared error.", above=0)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.reward, str) and (self.label or not callable(self.reward)):
            raise ValueError("reward is a model, with a label if it has any, or else a part")

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from (*super().conflicts(spec), *idle_regularizers(spec), *unfit_policy(spec))
        if spec.data and spec.data.stream:
            yield 'it needs separate prompts: data.stream = false, with documents = "line"'
        if self._room(spec) < 1:
            yield f"max_tokens = {self.max_tokens} leaves no room for a prompt in model.context"

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        """The value head. The norm spares it the outsize features of pretrained models."""
        value = nn.Linear(blueprint.width, 1)
        for parameter in value.parameters():
            nn.init.zeros_(parameter)
        return nn.Sequential(nn.LayerNorm(blueprint.width, elementwise_affine=False), value)

    def set_up(self, model: lmloom.Network) -> None:
        self._others(model)

    def prepare(
        self, model: lmloom.Network, batch: lmloom.Batch, done: float
    ) -> Iterator[lmloom.Batch]:
        rollouts, rewards, log_ratios = self._explore(model, self._prompts(model, batch), None)
        for name, mean in _means(_sums(rollouts, rewards, log_ratios)).items():
            lmloom.report(name, torch.as_tensor(mean))
        batch = rollouts.batch
        with lmloom.inference(model):
            values = spread(batch, self._values(model, batch.pick(model.encode(batch))))
        mask = batch.scored_mask
        last = mask & ~torch.cat([mask[:, 1:], torch.zeros_like(mask[:, :1])], 1)
        gains = advantages(
            last * rewards[:, None] - self.beta * log_ratios, values, self.gae_lambda
        )
        own = batch.pick(gains)
        whitened = (gains - own.mean()) / (own.std(correction=0) + 1e-6)
        extras = {"old": rollouts.log_probs, "advantages": whitened, "returns": gains + values}
        batch = attrs.evolve(batch, extras=extras)
        for _ in range(self.epochs):
            yield from batch.split(math.ceil(len(rewards) / self.minibatches))

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        old, gains, returns = (
            batch.pick(batch.extras[k]) for k in ("old", "advantages", "returns")
        )
        with without_noise(model):
            hidden = batch.pick(model.encode(batch))
            ratios = (model.token_log_probs(hidden, batch.pick(batch.targets)) - old).exp()
        clipped = ratios.clamp(1 - self.clip, 1 + self.clip)
        errors = (self._values(model, hidden) - returns).square()
        lmloom.report("ratio", ratios.mean())
        lmloom.report("value_error", errors.mean())
        losses = self.value_weight * errors - torch.minimum(ratios * gains, clipped * gains)
        return lmloom.Loss(losses.sum(), len(losses))

    def measure(self, model: lmloom.Network, batch: lmloom.Batch) -> dict[str, Any]:
        """The random numbers depend on the prompts alone, so that checkpoints compare fairly."""
        if not (prompts := self._prompts(model, batch)):
            return {}
        generator = torch.Generator(model.device).manual_seed(int(batch.extras["owner"][0]))
        rollouts, *outcome = self._explore(model, prompts, generator)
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
        self, model: lmloom.Network, prompts: list[list[int]], generator: torch.Generator | None
    ) -> tuple[Rollouts, Tensor, Tensor]:
        """Answers, their rewards, and each token's ln(p / p_start) as [answers, time]."""
        start, reward = self._others(model)
        rollouts = sample(model, prompts, self.max_tokens, generator)
        rewards = [float(each) for each in reward(rollouts.prompts, rollouts.answers)]
        if len(rewards) != len(prompts):
            raise lmloom.LmloomError(
                f"the reward gave {len(rewards)} numbers for {len(prompts)} answers"
            )
        for value, prompt, answer in zip(rewards, rollouts.prompts, rollouts.answers, strict=True):
            if not math.isfinite(value):
                raise lmloom.LmloomError(
                    f"the reward is {value} for the answer {answer[:60]!r} to {prompt[-60:]!r}. "
                    "The run's last checkpoint is as it was."
                )
        with lmloom.inference(start):
            theirs = spread(rollouts.batch, self.token_log_probs(start, rollouts.batch))
        return rollouts, theirs.new_tensor(rewards), rollouts.log_probs - theirs

    def _others(self, model: lmloom.Network) -> tuple[lmloom.Model, Judge]:
        """The starting model and the reward, which last as long as `model` does."""
        if model not in self._companions:
            reward = self.reward
            if isinstance(reward, str):
                reward = judge(lmloom.load(reward, device="cpu").to(model.device), self.label)
            self._companions[model] = reference(model), reward
        return self._companions[model]

    @functools.cached_property
    def _companions(self) -> weakref.WeakKeyDictionary[lmloom.Network, tuple[lmloom.Model, Judge]]:
        return weakref.WeakKeyDictionary()

    def _prompts(self, model: lmloom.Network, batch: lmloom.Batch) -> list[list[int]]:
        return prompts_of(model, batch, self._room(model.spec))

    def _room(self, spec: lmloom.Spec) -> int:
        return spec.model.context - self.max_tokens - spec.model.end_prompt

    def _values(self, model: lmloom.Network, hidden: Tensor) -> Tensor:
        assert model.objective
        values: Tensor = model.objective(hidden)[:, 0].float()
        return values

    @classmethod
    def law_examples(cls) -> Iterable[Self]:
        return [cls(reward=reward, max_tokens=4) for reward in Function.law_examples()]

    def law_spec(self) -> Mapping[str, Any]:
        return {"data": {"stream": False}}

    def law_exemptions(self) -> Mapping[str, str]:
        return {"empty": "A prompt has nothing to score until PPO has answered it."}


def advantages(rewards: Tensor, values: Tensor, trust: float) -> Tensor:
    """Generalised advantage estimation with no discount. All are [answers, time], 0 past an end."""
    result, following, next_values = torch.zeros_like(rewards), 0 * rewards[:, 0], 0 * values[:, 0]
    for t in reversed(range(rewards.shape[1])):
        following = rewards[:, t] + next_values - values[:, t] + trust * following
        result[:, t], next_values = following, values[:, t]
    return result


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
