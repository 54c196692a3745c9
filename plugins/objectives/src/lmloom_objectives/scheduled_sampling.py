"""Scheduled sampling."""

from collections.abc import Iterable

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import lmloom
from lmloom_objectives.mle import MLE


@attrs.frozen
class ScheduledSampling(MLE):
    """Maximum likelihood after some inputs are replaced by the model's own samples.

    Their share grows in a straight line over the run. All positions are sampled in one extra pass,
    so it costs the same for any encoder. Each further pass samples after the last one's samples,
    and as many passes as positions would equal feeding them one by one.
    """

    start: float = lmloom.option(0.0, "The share at the first step.", at_least=0, at_most=1)
    end: float = lmloom.option(0.25, "The share at the last.", at_least=0, at_most=1)
    passes: int = lmloom.option(1, "Rounds of sampling for each batch.", at_least=1, at_most=1000)

    def prepare(
        self, model: lmloom.Network, batch: lmloom.Batch, done: float
    ) -> Iterable[lmloom.Batch]:
        def sample(logits: Tensor, rows: slice) -> Tensor:
            # A diverged model still has to give ids, so that the loop can say what went wrong.
            weights = model.spec.projection.log_probs(logits).exp().nan_to_num(1)
            return torch.multinomial(weights, 1)[:, 0]

        # Only a token that the model is asked to predict may come back as its own input.
        share, scorable = self.start + (self.end - self.start) * done, batch.scored
        chosen = torch.rand(batch.ids.shape, device=batch.ids.device)[:, :-1] < share
        chosen = chosen if scorable is None else chosen & scorable[:, :-1]
        if batch.documents is not None:  # The next one's BOS stays.
            chosen &= batch.documents.diff() == 0
        for _ in range(self.passes):
            with torch.no_grad():
                samples = model.map_logits(model.encode(batch)[:, :-1][chosen], sample)
            batch = attrs.evolve(
                batch, ids=batch.ids.masked_scatter(F.pad(chosen, (1, 0)), samples)
            )
        return [batch]
