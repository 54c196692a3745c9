"""Held-out figures, with every token and every EOS scored exactly once."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

from lmloom._corpus.tokens import Tokens
from lmloom._corpus.windows import Passage, Sweep
from lmloom._network.network import Network, inference


def evaluate(
    model: Network, tokens: Tokens, sweep: Sweep, tick: Callable[[int], None]
) -> dict[str, Any]:
    """The objective's figures, always in full precision. `tick` hears how many tokens are done."""
    ids, data, objective = tokens.ids(), model.spec.data, model.spec.objective
    edges = (0, len(ids)) if data is None or data.stream else tokens.edges()
    passages = (Passage(ids[start:stop]) for start, stop in itertools.pairwise(edges))
    sums: dict[str, float] = collections.defaultdict(float)
    done = 0
    with inference(model):
        for batch in sweep.batches(passages):
            for name, value in objective.measure(model, batch.to(model.device)).items():
                sums[name] += float(value)
            done += len(batch.pick(batch.targets))
            tick(done)
    return objective.figures({**tokens.totals, **sums})
