"""Changes to the next token's distribution, which compose under any decoder."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

import lmloom


@attrs.frozen
class RepetitionPenalty(lmloom.Processor):
    """Lowers the logit of each token of the prompt and the text so far (Keskar et al., 2019).

    As in transformers, a positive logit is divided by the penalty and a negative one multiplied.
    """

    penalty: float = lmloom.option(1.2, "1 changes nothing.", above=0)

    def adjust_logits(self, logits: Tensor, hypotheses: Sequence[lmloom.Hypothesis]) -> Tensor:
        seen = torch.zeros_like(logits, dtype=torch.bool)
        for row, hypothesis in zip(seen, hypotheses, strict=True):
            ids = torch.tensor([*{*hypothesis.prompt_ids, *hypothesis.ids}], dtype=torch.long)
            row.index_fill_(0, ids.to(row.device, non_blocking=row.is_cuda), True)
        lowered = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
        return lowered.where(seen, logits)


@attrs.frozen
class MinP(lmloom.Processor):
    """Rules out the tokens that are much less likely than the likeliest (Nguyen et al., 2024)."""

    p: float = lmloom.option(0.1, "The least share of the top probability.", at_least=0, at_most=1)

    def adjust_log_probs(
        self, log_probs: Tensor, hypotheses: Sequence[lmloom.Hypothesis]
    ) -> Tensor:
        shares = (log_probs - log_probs.amax(-1, keepdim=True)).exp()
        return log_probs.masked_fill(shares < self.p, -math.inf)
