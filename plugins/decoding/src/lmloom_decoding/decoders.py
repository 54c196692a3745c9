"""Greedy decoding, sampling and beam search, and processors that compose under any of them."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

import lmloom


@attrs.frozen
class Greedy(lmloom.Decoder):
    """Always the likeliest token, and the lowest id of several that tie."""

    def choose(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        return log_probs.argmax(-1)

    def choose_separately(self, log_probs: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        if type(self).choose is not Greedy.choose:
            return super().choose_separately(log_probs, generators)
        return log_probs.argmax(-1)


@attrs.frozen
class Sampling(lmloom.Decoder):
    """Draws each token from the model's distribution, after temperature, top-k, top-p and min-p.

    They act on log-probabilities, so they mean the same for every projection, and a token that
    the model rules out is never drawn.
    """

    temperature: float = lmloom.option(1.0, "Below 1 sharpens, and 0 is greedy.", at_least=0)
    top_k: int | None = lmloom.option(None, "Keep so many likeliest tokens.", at_least=1)
    top_p: float = lmloom.option(1.0, "Keep the fewest that sum to this.", above=0, at_most=1)
    min_p: float = lmloom.option(
        0.0, "Keep those with this share of the top probability.", at_least=0, at_most=1
    )

    def choose(self, log_probs: Tensor, generator: torch.Generator | None) -> Tensor:
        return self._draw(log_probs, [generator])

    def choose_separately(self, log_probs: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        if type(self).choose is not Sampling.choose:
            return super().choose_separately(log_probs, generators)
        return self._draw(log_probs, generators)

    def _draw(self, log_probs: Tensor, generators: Sequence[torch.Generator | None]) -> Tensor:
        """Draw with one generator for all rows, or with one for each.

        With exponential noise, the argmax of p / noise has the distribution p.
        """
        if self.temperature == 0:
            return log_probs.argmax(-1)
        probabilities = self.distribution(log_probs)
        noise = torch.empty_like(probabilities)
        for part, generator in zip(noise.chunk(len(generators)), generators, strict=True):
            part.exponential_(generator=generator)
        return (probabilities / noise).argmax(-1)

    def log_odds_bound(self, log_odds: Tensor) -> Tensor:
        cuts = self.top_p < 1 or self.min_p or (self.top_k or math.inf) < len(log_odds)
        whole = self.temperature > 0 and not cuts
        return log_odds / self.temperature if whole else super().log_odds_bound(log_odds)

    def distribution(self, log_probs: Tensor) -> Tensor:
        """The probabilities that `choose` draws from, at a temperature above 0."""
        scores = log_probs if self.temperature == 1 else self._tempered(log_probs)
        if self.top_k is None and self.top_p == 1:
            return self._probabilities(scores)
        ranked, order = scores.sort(dim=-1, descending=True, stable=True)
        ranked, order = ranked[:, : self.top_k], order[:, : self.top_k]
        if self.top_p < 1:
            enough = ranked.softmax(-1).cumsum(-1)[:, :-1] >= self.top_p * (1 - 1e-6)  # rounding
            ranked[:, 1:].masked_fill_(enough, -math.inf)
        return torch.zeros_like(scores).scatter(-1, order, self._probabilities(ranked))

    def _tempered(self, log_probs: Tensor) -> Tensor:
        """With the best at 0 and a divisor that the type can hold, no score can become NaN."""
        gaps, limits = log_probs - log_probs.amax(-1, keepdim=True), torch.finfo(log_probs.dtype)
        return gaps / min(max(self.temperature, limits.tiny), limits.max)

    def _probabilities(self, scores: Tensor) -> Tensor:
        kept = MinP(p=self.min_p).adjust_log_probs(scores, ()) if self.min_p else scores
        return kept.softmax(-1)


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
