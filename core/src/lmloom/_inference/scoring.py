"""The probability of a text."""

from collections.abc import Sequence

import attrs
import numpy as np
import torch

from lmloom._corpus.windows import Passage
from lmloom._inference.reach import half_window, plan_sweep
from lmloom._network.network import Network, inference


@attrs.frozen(kw_only=True)
class Score:
    """`log_prob` is in nats, over `tokens` tokens. `float(score)` gives it too.

    With `pseudo` it is a masked model's pseudo-log-likelihood, which is not a probability.
    """

    text: str
    tokens: int
    log_prob: float
    zero_probability_tokens: int
    pseudo: bool

    def __float__(self) -> float:
        return self.log_prob


def score(model: Network, texts: Sequence[str], *, given: str, eos: bool) -> list[Score]:
    tokenizer, objective = model.tokenizer, model.spec.objective
    prefix, suffix = tokenizer.encode(given), [tokenizer.eos] * eos
    passages = [
        Passage(np.array([*prefix, *ids, *suffix], np.int64), len(prefix))
        for ids in tokenizer.tokenize_many(texts)
    ]
    sums = torch.zeros(len(texts), dtype=torch.float64)
    zeros = torch.zeros(len(texts), dtype=torch.int64)
    with inference(model):
        for batch in plan_sweep(model, stride=half_window(model)).batches(passages):
            owners = batch.pick(batch.extras["owner"][:, None].expand_as(batch.ids))
            log_probs = objective.token_log_probs(model, batch.to(model.device)).cpu()
            sums.index_add_(0, owners, log_probs.double())
            zeros.index_add_(0, owners, log_probs.isneginf().long())
    return [
        Score(
            text=text,
            tokens=len(ids) - len(prefix),
            log_prob=total,
            zero_probability_tokens=n,
            pseudo=objective.masked,
        )
        for text, (ids, _), total, n in zip(
            texts, passages, sums.tolist(), zeros.tolist(), strict=True
        )
    ]
