"""A causal model's likeliest next words, however many tokens each takes."""

import collections
import math
import re

import torch

import lmloom

_LONGEST = 24  # tokens in a word
_STARTS_OUTSIDE_A_WORD = re.compile(r"\W")


def likeliest_words(model: lmloom.Model, before: str, count: int) -> list[str]:
    """A beam search in which a word is complete when the next token cannot belong to it."""
    prompt = before.rstrip(" ")
    shape = re.compile(r" (\w*)" if prompt != before else r" ?(\w*)")
    boundaries = _boundaries(model.tokenizer)
    found: dict[str, float] = collections.defaultdict(float)

    def word(hypothesis: lmloom.Hypothesis) -> str | None:
        """The word so far, without a last character that is still incomplete."""
        match = shape.fullmatch(hypothesis.spelled().decode(errors="ignore"))
        return match and match[1]

    frontier = model.frontier([prompt], _LONGEST)
    while live := frontier.live:
        totals = frontier.log_probs().cpu() + torch.tensor([[h.log_prob] for h in live])
        for row, hypothesis in enumerate(live):
            if (text := word(hypothesis)) and hypothesis.spelled().endswith(text.encode()):
                found[text] += totals[row, boundaries].logsumexp(0).exp().item()
                totals[row, boundaries] = -math.inf
        cutoff = min(sorted(found.values())[-count:]) if len(found) >= count else 0
        values, places = totals.flatten().topk(min(4 * count, totals.numel()))
        places = places[values.exp() > cutoff]
        rows, ids = places // totals.shape[1], places % totals.shape[1]
        frontier.advance([h for h in frontier.extend(rows, ids) if word(h) is not None][:count])
    return sorted(found, key=found.__getitem__, reverse=True)[:count]


def _boundaries(tokenizer: lmloom.Tokenizer) -> list[int]:
    """EOS, and the symbols that start outside a word when they follow another."""
    skip = len(tokenizer.decode_bytes([0]))
    spellings = (tokenizer.decode_bytes([0, i])[skip:] for i in range(tokenizer.size))
    return [
        symbol
        for symbol, spelling in enumerate(spellings)
        if not spelling or _STARTS_OUTSIDE_A_WORD.match(spelling.decode(errors="ignore"))
    ]
