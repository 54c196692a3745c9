from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import lmloom


@attrs.frozen
class MultiToken(lmloom.Objective):
    """Predicts the next token as usual, and each of a few after it through a head of its own.

    After Gloeckle et al. 2024, "Better & Faster Large Language Models via Multi-token
    Prediction". Here a head is a residual feed-forward layer, which the drafter `Heads` uses too.
    """

    tokens: int = lmloom.option(3, "How many to predict, the next one included.", at_least=2)
    weight: float = lmloom.option(0.3, "Of each later token's loss.", at_least=0)

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        width = blueprint.width
        return nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            for _ in range(self.tokens - 1)
        )

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        hidden = model.encode(batch)
        total, terms = model.loss(batch.pick(hidden), batch.pick(batch.targets))
        assert isinstance(model.objective, nn.ModuleList)
        for skip, head in enumerate(model.objective, start=1):
            scored = batch.scored_mask[:, skip:]
            early, targets = hidden[:, :-skip][scored], batch.targets[:, skip:][scored]
            total = total + self.weight * model.loss(early + head(early), targets).total
        return lmloom.Loss(total, terms)


@attrs.frozen
class Heads(lmloom.Drafter):
    """Drafts the likeliest token of each head of a model that was trained with `multi-token`."""

    def start(self, model: lmloom.Network) -> lmloom.Drafter:
        if not isinstance(model.spec.objective, MultiToken):
            raise lmloom.LmloomError('this model was not trained with the objective "multi-token"')
        return self

    def draft(self, model: Any, ids: Sequence[int], hidden: Tensor, count: int) -> list[int]:
        later = torch.stack([hidden + head(hidden) for head in model.objective[:count]])
        return [*model.logits(later).argmax(-1).tolist()]

    def law_spec(self) -> dict[str, Any]:
        return {"objective": MultiToken()}
