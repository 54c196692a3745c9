"""Maximum likelihood: of the next token, after the model's own samples, and of masked tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import lmloom

_TOKENS_AT_ONCE = 4096


@attrs.frozen
class MLE(lmloom.Objective):
    """Maximum likelihood with teacher forcing: the projection's loss on each true next token."""

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        return model.loss(batch.pick(model.encode(batch)), batch.pick(batch.targets))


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


class Cloze(lmloom.Batch):
    """A batch whose targets stand at the places of its inputs, not one later."""


@attrs.frozen
class MLM(MLE):
    """Predicts hidden tokens from both sides. The encoder must be bidirectional.

    Each batch draws its own: 80% of them become the mask, 10% a random symbol and 10% stay. On
    held-out text all become the mask, and which they are depends on their place alone.
    """

    masked = True
    needs_prepare = False  # `loss` does it if need be.

    rate: float = lmloom.option(0.15, "The share of tokens to predict.", above=0, at_most=1)

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.encoder.direction != "bidirectional":
            yield 'a masked model looks both ways. Its encoder needs direction = "bidirectional".'
        if spec.model.context < 2:
            yield "a masked model needs a context of at least 2"

    def prepare(
        self, model: lmloom.Network, batch: lmloom.Batch, done: float
    ) -> Iterable[lmloom.Batch]:
        whole, scorable = _whole(batch)
        chance, fate = torch.rand(2, *whole.ids.shape, device=whole.ids.device)
        chosen = scorable & (chance < self.rate)
        strays = torch.randint_like(whole.ids, model.tokenizer.size)
        ids = whole.ids.masked_fill(chosen & (fate < 0.8), model.tokenizer.mask)
        yield attrs.evolve(
            whole, ids=torch.where(chosen & (fate >= 0.9), strays, ids), scored=chosen
        )

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        if not isinstance(batch, Cloze):  # from a user's own loop
            (batch,) = self.prepare(model, batch, 0)
        return super().loss(model, batch)

    def measure(self, model: lmloom.Network, batch: lmloom.Batch) -> dict[str, Tensor]:
        whole, scorable = _whole(batch)
        if model.tokenizer.mask < model.tokenizer.size:  # BERT never learned to predict [SEP].
            scorable = scorable & (whole.ids != model.tokenizer.eos)
        places = batch.extras["start"][:, None] + torch.arange(-1, batch.ids.shape[1]).to(whole.ids)
        chosen = scorable & (_scatter(batch.extras["owner"][:, None], places) < self.rate)
        whole = attrs.evolve(whole, ids=whole.ids.masked_fill(chosen, model.tokenizer.mask))
        return model.measure(model.encode(whole)[chosen], whole.targets[chosen], accuracy=True)

    def figure_directions(self) -> Mapping[str, str]:
        return {**super().figure_directions(), "accuracy": "higher"}

    def figures(self, totals: Mapping[str, float]) -> dict[str, Any]:
        return {
            "tokens": totals["tokens"],
            "bytes": totals["bytes"],
            "masked_tokens": round(totals["rows"]),
            "loss": totals["nats"] / totals["rows"],
            "accuracy": totals["right"] / totals["rows"],
        }

    def token_log_probs(self, model: lmloom.Network, batch: lmloom.Batch) -> Tensor:
        """Each token given all the others, from a copy of its row in which it alone is masked."""
        whole, scorable = _whole(batch)
        results = []
        for group in scorable.nonzero().split(max(_TOKENS_AT_ONCE // whole.ids.shape[1], 1)):
            rows, places = group.T
            ids = whole.ids[rows].scatter(1, places[:, None], model.tokenizer.mask)
            layout = lmloom.Layout(real=None if whole.real is None else whole.real[rows])
            hidden = model.advance(ids, layout=layout)[0][range(len(ids)), places]
            results.append(model.token_log_probs(hidden, whole.ids[rows, places]))
        return torch.cat(results)


def _whole(batch: lmloom.Batch) -> tuple[lmloom.Batch, Tensor]:
    """Each row's first input and all its targets as one sequence, and which may be predicted."""
    ids = torch.cat([batch.ids[:, :1], batch.targets], dim=1)
    real = None if batch.real is None else F.pad(batch.real, (1, 0), value=True)
    whole = Cloze(ids=ids, targets=ids, real=real, extras=batch.extras)
    return whole, F.pad(batch.scored_mask, (1, 0))


def _scatter(owners: Tensor, places: Tensor) -> Tensor:
    """A number in [0, 1) for each place that looks random. The very first is 0, so is chosen."""
    bits = (owners * 1_000_003 + places) % 2**31
    for multiplier in (0x45D9F3B, 0x2C1B3C6D, 0x297A2D39):
        bits = (bits ^ (bits >> 15)) * multiplier % 2**31
    return bits / 2**31
