"""Group relative policy optimisation (Shao et al., 2024)."""

from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_rlhf.policy import without_noise
from lmloom_rlhf.reinforcement import Reinforcement
from lmloom_rlhf.rollouts import Rollouts, log_probs_at, sample

_ROWS = 64  # answers that are written at once


@attrs.frozen
class GRPO(Reinforcement):
    """Answers each prompt several times, and moves towards the answers that beat their group.

    It needs no value head. The loss is a mean over tokens, as in DAPO. Validation answers each
    prompt once, greedily, so with a reward of 1 for a right answer its `reward` is the accuracy.
    """

    # Each prompt is answered several times, so a step takes few.
    implies = {"train": {**Reinforcement.implies["train"], "batch_size": 8}}  # noqa: RUF012

    beta: float = lmloom.option(0.0, "The price of a nat of KL from the start.", at_least=0)
    group: int = lmloom.option(8, "Answers to each prompt.", at_least=2, at_most=4096)
    temperature: float = lmloom.option(1.0, "Of the answers, and of the ratios.", above=0)
    epochs: int = lmloom.option(1, "Updates from each step's answers.", at_least=1)

    def write(
        self,
        model: lmloom.Network,
        prompts: list[list[int]],
        ending: int | None,
        generator: torch.Generator | None,
    ) -> Rollouts:
        count, temperature = (1, 0.0) if generator else (self.group, self.temperature)
        repeated = [prompt for prompt in prompts for _ in range(count)]
        return sample(
            model,
            repeated,
            self.max_tokens,
            None,
            ending=ending,
            temperature=temperature,
            rows=_ROWS,
        )

    def log_ratios(self, model: lmloom.Network, rollouts: Rollouts) -> Tensor:
        """A free KL is not worth a pass, and is reported as 0."""
        return super().log_ratios(model, rollouts) if self.beta else 0 * rollouts.log_probs

    def prepare(
        self, model: lmloom.Network, batch: lmloom.Batch, done: float
    ) -> Iterator[lmloom.Batch]:
        rollouts, rewards, log_ratios = self.explore_and_report(model, batch)
        gains = advantages(rewards.view(-1, self.group)).flatten()
        extras = {
            "old": rollouts.log_probs,
            "reference": rollouts.log_probs - log_ratios,
            "advantages": gains[:, None].expand_as(log_ratios),
        }
        batch = attrs.evolve(rollouts.batch, extras=extras)
        if gains.any() and not self.beta:  # A group of equal rewards has no gradient.
            kept = gains.view(-1, self.group).any(1).repeat_interleave(self.group)
            own = {
                name: getattr(batch, name)[kept]
                for name in ("ids", "targets", "real", "scored", "prefix")
            }
            batch = lmloom.Batch(**own, extras={name: x[kept] for name, x in extras.items()})
        for _ in range(self.epochs):
            yield batch

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        old, start, gains = (
            batch.pick(batch.extras[k]) for k in ("old", "reference", "advantages")
        )
        with without_noise(model):
            log_probs = log_probs_at(model, batch, self.temperature)
        ratios, gaps = (log_probs - old).exp(), start - log_probs
        lmloom.report("ratio", ratios.mean())
        losses = -self.surrogate(ratios, gains)
        if self.beta:
            losses = losses + self.beta * (gaps.exp() - gaps - 1)
        return lmloom.Loss(losses.sum(), len(losses))


def advantages(rewards: Tensor) -> Tensor:
    """[prompts, group]: how many standard deviations each lies above the mean of its group."""
    gaps = rewards - rewards.mean(1, keepdim=True)
    differ = rewards.amax(1, keepdim=True) > rewards.amin(1, keepdim=True)
    return differ * gaps / (rewards.std(1, keepdim=True) + 1e-4)
