"""Beam search."""

import collections
import math
from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

import lmloom
from lmloom_decoding.greedy import Greedy


@attrs.frozen
class Beam(Greedy):
    """Keeps the `width` likeliest continuations, and answers with the best that has finished.

    Finished ones are ranked by log-probability / length ^ `length_penalty`, with EOS counted. The
    search ends when no live one could still overtake the best.
    """

    width: int = lmloom.option(4, "Continuations kept for each prompt.", at_least=1)
    length_penalty: float = lmloom.option(
        1.0, "0 favours short answers, 1 takes the mean.", at_least=0
    )
    exhaustive: bool = lmloom.option(
        True, "False ends sooner, when no live one leads as it stands."
    )

    def search(
        self, frontier: lmloom.Frontier, generator: torch.Generator | None
    ) -> Iterator[lmloom.Hypothesis]:
        best: dict[int, lmloom.Hypothesis] = {}
        while live := frontier.live:
            log_probs, rows = frontier.log_probs(), collections.defaultdict(list)
            totals = log_probs + log_probs.new_tensor([[each.log_prob] for each in live])
            for row, hypothesis in enumerate(live):
                rows[hypothesis.prompt].append(row)
            kept = []
            for prompt, own in rows.items():
                ranked = self._extensions(frontier, totals, own)
                for done in (each for each in ranked[: self.width] if each.finish):
                    best[prompt] = max(best.get(prompt, done), done, key=self._rank)
                to_beat = self._rank(best[prompt]) if prompt in best else -math.inf
                growing = [each for each in ranked if not each.finish][: self.width]
                kept += [each for each in growing if self._hope(each, frontier) > to_beat]
            frontier.advance(kept)
        yield from best.values()

    def _extensions(
        self, frontier: lmloom.Frontier, totals: Tensor, rows: list[int]
    ) -> list[lmloom.Hypothesis]:
        """The likeliest that are possible, with spares, as each row may end in several ways."""
        flat, size = totals[rows].flatten(), totals.shape[1]
        values, places = flat.topk(min((1 + len(frontier.ends)) * self.width, len(flat)))
        possible = places[values.isfinite()].tolist()
        return frontier.extend([rows[i // size] for i in possible], [i % size for i in possible])

    def _rank(self, hypothesis: lmloom.Hypothesis) -> float:
        return hypothesis.log_prob / math.pow(hypothesis.length, self.length_penalty)

    def _hope(self, hypothesis: lmloom.Hypothesis, frontier: lmloom.Frontier) -> float:
        """Its rank if it grew to the limit with certain tokens only."""
        if not self.exhaustive:
            return self._rank(hypothesis)
        return hypothesis.log_prob / math.pow(frontier.max_tokens, self.length_penalty)
