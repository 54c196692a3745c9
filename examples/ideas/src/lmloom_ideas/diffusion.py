import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

import lmloom

_MLM: Any = lmloom.get("objective", "mlm")
_SAMPLING: Any = lmloom.get("decoder", "sampling")
_DRAWS = 8


@attrs.frozen
class Diffusion(lmloom.Objective):
    """Masks any share of a row, and predicts those tokens from the others.

    After Sahoo et al. 2024, "Simple and Effective Masked Diffusion Language Models". With n of a
    row's L tokens masked, for an n drawn evenly, L / n times their loss is on average an upper
    bound on the row's negative log-likelihood (Ou et al. 2025).
    """

    masked = upper_bound = True
    decoder = "unmasking"

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        yield from _MLM().conflicts(spec)
        if any(type(part).retarget is not lmloom.Regularizer.retarget for part in spec.regularizer):
            yield "its loss is a bound, and would ignore a regularizer that changes the targets"

    def prepare(
        self, model: lmloom.Network, batch: lmloom.Batch, done: float
    ) -> Iterable[lmloom.Batch]:
        rows, time = batch.ids.shape
        return [noised(model, batch, torch.rand(rows, time + 1, device=batch.ids.device))]

    def loss(self, model: lmloom.Network, batch: lmloom.Batch) -> lmloom.Loss:
        log_probs = model.token_log_probs(
            batch.pick(model.encode(batch)), batch.pick(batch.targets)
        )
        lengths = batch.extras["length"]
        weights = (lengths / batch.scored_mask.sum(1).clamp(min=1))[:, None].expand_as(batch.ids)
        return lmloom.Loss(-(batch.pick(weights) * log_probs).sum(), int(lengths.sum()))

    def measure(self, model: lmloom.Network, batch: lmloom.Batch) -> dict[str, Tensor]:
        """A held-out row's masks depend on its place alone, so every run meets the same ones.

        The bound holds on average, so each row is masked several times, from lightly to heavily.
        """
        seeds = (batch.extras["owner"] * 1_000_003 + batch.extras["start"]).tolist()
        shape = _DRAWS, batch.ids.shape[1] + 1
        rows = [torch.rand(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        draws = torch.stack(rows, 1)
        draws[..., 0] = (draws[..., 0] + torch.arange(_DRAWS)[:, None]) / _DRAWS
        batches = (noised(model, batch, noise) for noise in draws.to(model.device))
        return {"nats": torch.stack([self.loss(model, own).total for own in batches]).mean()}

    def token_log_probs(self, model: lmloom.Network, batch: lmloom.Batch) -> Tensor:
        scores: Tensor = _MLM().token_log_probs(model, batch)
        return scores


def noised(model: lmloom.Network, batch: lmloom.Batch, noise: Tensor) -> lmloom.Batch:
    """Each row's first input and its targets as one text, in which some targets are masked.

    The first of a row's `noise` chooses how many, and the others choose which.
    """
    text = torch.cat([batch.ids[:, :1], batch.targets], 1)
    scorable = F.pad(batch.scored_mask, (1, 0))
    lengths = scorable.sum(1)
    ranks = noise.masked_fill(~scorable, 2).argsort(1).argsort(1)
    masked = scorable & (ranks <= (noise[:, 0] * lengths).long()[:, None])
    return lmloom.Batch(
        ids=text.masked_fill(masked, model.tokenizer.mask),
        targets=text,
        real=None if batch.real is None else F.pad(batch.real, (1, 0), value=True),
        scored=masked,
        extras={"length": lengths},
    )


@attrs.frozen
class Unmasking(_SAMPLING):  # type: ignore[misc]
    """Puts a block of masks after the text, and fills them in over some passes.

    The order is random, and at a temperature of 0 the surest tokens come first.
    """

    block: int = lmloom.option(32, "Tokens, up to half of the context.", at_least=1)
    steps: int = lmloom.option(32, "Passes for a block. Fewer are faster, and worse.", at_least=1)

    def write(
        self, model: Any, ids: list[int], max_tokens: int, generator: torch.Generator | None
    ) -> Iterator[int]:
        if not model.spec.objective.masked:
            raise lmloom.LmloomError("unmasking needs a model that was trained on masks")
        context, device = model.spec.model.context, model.device
        size = min(self.block, context // 2)
        while True:
            known = ids[size - context :]
            text = torch.tensor([*known, *[model.tokenizer.mask] * size], device=device)
            open_ = len(known) + torch.randperm(size, generator=generator, device=device)
            for left in range(min(self.steps, size), 0, -1):
                log_probs = model.log_probs(model.advance(text[None])[0][0, open_])
                if self.temperature == 0:
                    order = log_probs.amax(-1).argsort(descending=True)
                    open_, log_probs = open_[order], log_probs[order]
                count = math.ceil(len(open_) / left)
                text[open_[:count]] = self.choose(log_probs[:count], generator)
                open_ = open_[count:]
            ids = text.tolist()
            yield from ids[len(known) :]
