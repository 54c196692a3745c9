"""What a model makes of given texts: their probabilities, and their encodings."""

import functools
import itertools
from collections.abc import Callable, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from lmloom._inference.windows import (
    Passage,
    SlidingWindows,
    half_window,
    refuse_if_labelled,
    sliding_windows,
)
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.network import Network
from lmloom._interfaces.tokenizer import Tokenizer, encode
from lmloom._model.network import inference

_EDGE = 64  # characters on each side of a boundary


@attrs.frozen(kw_only=True)
class Score:
    """A text's `log_prob` in nats, over `tokens` tokens. `float(score)` gives it too.

    It is the sum of `log_probs`, one for each of `ids`. With `pseudo` it is a masked model's
    pseudo-log-likelihood, which is not a probability. Any `unknown_tokens` flatter it.
    """

    text: str
    tokens: int
    log_prob: float
    zero_probability_tokens: int
    unknown_tokens: int = 0
    pseudo: bool
    ids: tuple[int, ...] = attrs.field(repr=False)
    log_probs: tuple[float, ...] = attrs.field(repr=False)

    def __float__(self) -> float:
        return self.log_prob


def score(
    model: Network, texts: Sequence[str], *, given: str, bos: bool, eos: bool, special_tokens: bool
) -> list[Score]:
    tokenizer, objective = model.tokenizer, model.spec.objective
    refuse_if_labelled(model)
    ids_of = functools.partial(encode, tokenizer, special_tokens=special_tokens)
    opening, closing = [tokenizer.bos] if bos else [], [tokenizer.eos] if eos else []
    context, passages = ids_of(given), []
    encoded = map(ids_of, texts) if special_tokens else tokenizer.tokenize_many(texts)
    for text, ids in zip(texts, encoded, strict=True):
        before = context
        if not model.spec.model.end_prompt and _splits_a_token(tokenizer, given, text):
            joined = ids_of(given + text)
            pairs = zip(context, joined, strict=False)
            shared = len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])
            before, ids = joined[:shared], joined[shared:]
        prompt = [*opening, *model.spec.as_prompt(before)]
        both_ways = len(prompt) if len(prompt) > len(opening) else 0  # Running text has no prompt.
        first, *rest = [*prompt, *ids, *closing] or [tokenizer.bos]
        passages.append(Passage(np.array(rest, np.int64), len(prompt[1:]), both_ways, first))
    windows = sliding_windows(model, stride=half_window(model))
    results = _by_passage(model, windows, passages, lambda b: objective.token_log_probs(model, b))
    if objective.masked and eos:  # It is there to be seen, and is none of the text's own tokens.
        results = [scored[:-1] for scored in results]
    scores = []
    for text, passage, result in zip(texts, passages, results, strict=True):
        log_probs, scored = tuple(result.tolist()), passage.tokens[passage.given :]
        scores.append(
            Score(
                text=text,
                tokens=len(log_probs),
                log_prob=sum(log_probs, 0.0),
                zero_probability_tokens=log_probs.count(-np.inf),
                unknown_tokens=int((scored == tokenizer.unknown).sum()),
                pseudo=objective.masked,
                ids=tuple(scored[: len(log_probs)].tolist()),
                log_probs=log_probs,
            )
        )
    return scores


def _splits_a_token(tokenizer: Tokenizer, given: str, text: str) -> bool:
    """Whether a context and a text that meet at a space have other tokens apart than joined."""
    end, start = given[-_EDGE:], text[:_EDGE]
    if not (end and start and " " in (end[-1], start[0])):
        return False
    return tokenizer.encode(end) + tokenizer.encode(start) != tokenizer.encode(end + start)


def encodings(model: Network, texts: Sequence[str], *, last: bool) -> list[Tensor]:
    """The vectors of BOS and each token, and of EOS if it reads both ways; or the `last` one."""
    spec, eos = model.spec, model.tokenizer.eos
    windows = sliding_windows(model, stride=half_window(model))
    if both_ways := spec.encoder.direction == "bidirectional":
        windows = attrs.evolve(windows, context=spec.model.context)
    encoded = model.tokenizer.tokenize_many(texts)
    inputs = ([*ids, eos] if both_ways else spec.as_prompt(ids) for ids in encoded)
    # The last input needs a target to stand before, and any will do.
    passages = [
        Passage(np.array([*ids, eos], np.int64), len(ids) if last else 0, len(ids) + 1)
        for ids in inputs
    ]
    results = _by_passage(model, windows, passages, lambda b: b.pick(model.encode(b, pool=False)))
    return [vectors[0] if last else vectors for vectors in results]


def _by_passage(
    model: Network,
    windows: SlidingWindows,
    passages: Sequence[Passage],
    function: Callable[[Batch], Tensor],
) -> Sequence[Tensor]:
    """Apply a `function` with a row for each scored position, and sort the rows by passage."""
    counts = [len(tokens) - given for tokens, given, *_ in passages]
    firsts = torch.tensor(np.cumsum(counts) - [len(tokens) for tokens, *_ in passages])
    results = torch.empty(0)
    with inference(model):
        for batch in windows.batches(passages):
            values = function(batch.to(model.device))
            if not len(results):
                results = values.new_empty(sum(counts), *values.shape[1:])
            starts = firsts[batch.extras["owner"]] + batch.extras["start"]
            results[batch.pick(starts[:, None] + torch.arange(batch.ids.shape[1]))] = values
    return list(results.cpu().split(counts))
