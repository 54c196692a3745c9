import attrs
from torch import nn

import lmloom


@attrs.frozen
class MultiToken(lmloom.Objective):
    """Predicts the next token as usual, and each of a few after it through a head of its own.

    After Gloeckle et al. 2024, "Better & Faster Large Language Models via Multi-token
    Prediction". Here a head is a residual feed-forward layer, and only training uses it.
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
