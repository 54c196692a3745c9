"""Proximal policy optimisation."""

import math
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor, nn

import lmloom
from lmloom_rlhf.policy import spread, without_noise
from lmloom_rlhf.reinforcement import Reinforcement


@attrs.frozen
class PPO(Reinforcement):
    """Maximises the reward of the model's own answers, less beta times the KL from where it began.

    Each step answers a batch of prompts, and then takes `epochs` times `minibatches` updates.
    Dropout stays off, so answers come from the distribution that scores them.
    """

    beta: float = lmloom.option(0.05, "The price of a nat of KL.", at_least=0)
    epochs: int = lmloom.option(2, "Passes over each step's answers.", at_least=1)
    minibatches: int = lmloom.option(1, "Updates in each pass.", at_least=1)
    gae_lambda: float = lmloom.option(
        0.95, "0 trusts the value head, and 1 the rewards alone.", at_least=0, at_most=1
    )
    value_weight: float = lmloom.option(0.1, "Of the value head's squared error.", above=0)

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        """The value head. The norm spares it the outsize features of pretrained models."""
        value = nn.Linear(blueprint.width, 1)
        for parameter in value.parameters():
            nn.init.zeros_(parameter)
        return nn.Sequential(nn.LayerNorm(blueprint.width, elementwise_affine=False), value)

    def prepare(
        self, model: lmloom.Network, batch: lmloom.Batch, done: float
    ) -> Iterator[lmloom.Batch]:
        rollouts, rewards, log_ratios = self.explore_and_report(model, batch)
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
        errors = (self._values(model, hidden) - returns).square()
        lmloom.report("ratio", ratios.mean())
        lmloom.report("value_error", errors.mean())
        losses = self.value_weight * errors - self.surrogate(ratios, gains)
        return lmloom.Loss(losses.sum(), len(losses))

    def _values(self, model: lmloom.Network, hidden: Tensor) -> Tensor:
        assert model.objective
        values: Tensor = model.objective(hidden)[:, 0].float()
        return values


def advantages(rewards: Tensor, values: Tensor, trust: float) -> Tensor:
    """Generalised advantage estimation with no discount. All are [answers, time], 0 past an end."""
    result, following, next_values = torch.zeros_like(rewards), 0 * rewards[:, 0], 0 * values[:, 0]
    for t in reversed(range(rewards.shape[1])):
        following = rewards[:, t] + next_values - values[:, t] + trust * following
        result[:, t], next_values = following, values[:, t]
    return result
