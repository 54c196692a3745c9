"""The word for a gap, from a masked model or a causal one."""

import collections
import math
import re
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

import lmloom

GAP = "[MASK]"
SHORTLIST = 50

_LONGEST = 24  # tokens in a word
_STARTS_OUTSIDE_A_WORD = re.compile(r"\W")


@attrs.frozen(kw_only=True)
class Candidate:
    text: str
    probability: float


def fill(
    model: lmloom.Model,
    text: str,
    candidates: Sequence[str] | None = None,
    *,
    top: int = 5,
    eos: bool = True,
) -> list[Candidate]:
    """The `top` words for the one [MASK] in `text`, or all `candidates`, the likeliest first.

    A masked model gives each word's probability at the gap. A causal one scores the whole text
    with each of its likeliest words, and the probabilities are shares among those.
    """
    if text.count(GAP) != 1:
        raise lmloom.LmloomError(f"the text must have one {GAP}, and has {text.count(GAP)}")
    if top < 1 or (candidates is not None and not (candidates and all(map(str.strip, candidates)))):
        raise lmloom.LmloomError("ask for at least one candidate, and let none be empty")
    before, _, after = text.partition(GAP)
    words = list(dict.fromkeys(candidates or ()))
    for word in words:
        _refuse_if_unknown(model.tokenizer, word)
    with lmloom.inference(model):
        if model.spec.objective.masked:
            found = _from_both_sides(model, before, after, words, top, eos)
        else:
            words = words or likeliest_words(model, before, max(top, SHORTLIST))
            found = _from_the_left(model, before, after, words, eos)
    return sorted(found, key=lambda word: -word.probability)[: None if candidates else top]


def _refuse_if_unknown(tokenizer: lmloom.Tokenizer, word: str) -> None:
    """It would get the probability of all unknown words together."""
    ids, unknown = tokenizer.encode(word), tokenizer.unknown
    if not ids or (unknown is not None and unknown in ids and word != tokenizer.spelling(unknown)):
        raise lmloom.LmloomError(f'"{word}" is not in the vocabulary, so it has no probability')


def _from_the_left(
    model: lmloom.Model, before: str, after: str, words: list[str], eos: bool
) -> list[Candidate]:
    scores = model.score([before + word + after for word in words], eos=eos)
    log_probs = torch.tensor([score.log_prob for score in scores], dtype=torch.float64)
    shares = log_probs.softmax(0).nan_to_num(0).tolist()  # A sparse model may rule out all.
    return [Candidate(text=word, probability=p) for word, p in zip(words, shares, strict=True)]


def _from_both_sides(
    model: lmloom.Model, before: str, after: str, words: list[str], top: int, eos: bool
) -> list[Candidate]:
    tokenizer = model.tokenizer
    # Where tokens carry the space before a word, that space belongs to the gap.
    carried = any(symbol[:1] == b" " and symbol[1:].strip() for symbol in tokenizer.vocabulary)
    space = " " if carried and before.endswith(" ") else ""
    left = [tokenizer.bos, *tokenizer.encode(before.removesuffix(space))]
    right = [*tokenizer.encode(after), tokenizer.eos] if eos else tokenizer.encode(after)
    if words:
        spellings = [tokenizer.encode(space + word) for word in words]
        log_probs = [_chain(model, left, ids, right) for ids in spellings]
        return [
            Candidate(text=w, probability=math.exp(p))
            for w, p in zip(words, log_probs, strict=True)
        ]
    probabilities = _at_first_mask(model, left, 1, right).exp()
    found: dict[str, float] = {}
    for symbol in probabilities.argsort(descending=True).tolist():
        if len(found) == top or probabilities[symbol] == 0:
            break
        if word := tokenizer.decode([symbol]).strip():
            found.setdefault(word, probabilities[symbol].item())
    return [Candidate(text=word, probability=p) for word, p in found.items()]


def _chain(model: lmloom.Model, left: list[int], ids: list[int], right: list[int]) -> float:
    """A word of several tokens gets a mask for each, and they are revealed from the left."""
    return sum(
        _at_first_mask(model, left + ids[:i], len(ids) - i, right)[symbol].item()
        for i, symbol in enumerate(ids)
    )


def _at_first_mask(model: lmloom.Model, left: list[int], masks: int, right: list[int]) -> Tensor:
    """A text longer than the context is seen through a window centred on the gap."""
    ids, context = left + [model.tokenizer.mask] * masks + right, model.spec.model.context
    start = max(min(len(left) - context // 2, len(ids) - context), 0)
    hidden, _ = model.advance(torch.tensor([ids[start : start + context]], device=model.device))
    return model.log_probs(hidden[0, len(left) - start, None])[0]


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
