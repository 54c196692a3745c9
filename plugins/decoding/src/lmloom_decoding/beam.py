"""Beam search."""

import collections
import itertools
import math
from collections.abc import Iterator

import attrs
import torch

import lmloom
from lmloom_decoding.greedy import Greedy


@attrs.frozen
class Beam(Greedy):
    """Keeps the `width` likeliest continuations, and answers with the best that has finished.

    Finished ones are ranked by log-probability / length ^ `length_penalty`, with EOS counted. The
    search ends when no live one could still overtake the best.
    """

    width: int = lmloom.option(4, "Continuations kept for each prompt.", at_least=1, at_most=4096)
    length_penalty: float = lmloom.option(
        1.0, "0 favours short answers, 1 takes the mean.", at_least=0, at_most=10
    )
    exhaustive: bool = lmloom.option(
        True, "False ends sooner, when no live one leads as it stands."
    )

    def search(
        self, frontier: lmloom.Frontier, generator: torch.Generator | None
    ) -> Iterator[lmloom.Hypothesis]:
        best: dict[int, lmloom.Hypothesis] = {}
        while frontier.live:
            kept = []
            for prompt, ranked in self._extensions(frontier).items():
                for child in ranked[: self.width]:
                    if child.finish:
                        best[prompt] = max(best.get(prompt, child), child, key=self._rank)
                to_beat = self._rank(best[prompt]) if prompt in best else -math.inf
                growing = [child for child in ranked if not child.finish][: self.width]
                kept += [child for child in growing if self._hope(child, frontier) > to_beat]
            frontier.advance(kept)
        yield from best.values()

    def _extensions(self, frontier: lmloom.Frontier) -> dict[int, list[lmloom.Hypothesis]]:
        """The likeliest possible extensions for each prompt, with spares for those that end."""
        live, log_probs = frontier.live, frontier.log_probs()
        so_far = torch.tensor([[hypothesis.log_prob] for hypothesis in live], dtype=log_probs.dtype)
        totals = log_probs + so_far.to(log_probs.device, non_blocking=log_probs.is_cuda)
        size, wanted = totals.shape[1], (1 + len(frontier.ends)) * self.width
        tops, start = [], 0
        for _, rows in itertools.groupby(live, key=lambda hypothesis: hypothesis.prompt):
            own = totals.flatten()[start : start + len([*rows]) * size]
            tops.append(start + own.topk(min(wanted, len(own))).indices)
            start += len(own)
        places, ranked = torch.cat(tops), collections.defaultdict(list)
        for extension in frontier.extend(places // size, places % size):
            if math.isfinite(extension.log_prob):
                ranked[extension.prompt].append(extension)
        return ranked

    def _rank(self, hypothesis: lmloom.Hypothesis) -> float:
        return hypothesis.log_prob / math.pow(hypothesis.length, self.length_penalty)

    def _hope(self, hypothesis: lmloom.Hypothesis, frontier: lmloom.Frontier) -> float:
        """Its rank if it grew to the limit with certain tokens only."""
        if not self.exhaustive:
            return self._rank(hypothesis)
        return hypothesis.log_prob / math.pow(frontier.max_tokens, self.length_penalty)
