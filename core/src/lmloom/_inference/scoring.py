"""What a model makes of given texts: their probabilities, and their encodings."""

import functools
import warnings
from collections.abc import Callable, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from lmloom._data.windows import Passage, SlidingWindows
from lmloom._inference.context import half_window, refuse_if_labelled, sliding_windows
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.tokenizer import Tokenizer, encode
from lmloom._model.network import Network, inference

_EDGE, _CHECKED = 64, 256  # characters on each side of a boundary, and texts


@attrs.frozen(kw_only=True)
class Score:
    """`log_prob` is in nats, over `tokens` tokens. `float(score)` gives it too.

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
    model: Network,
    texts: Sequence[str],
    *,
    given: str,
    bos: bool,
    eos: bool,
    special_tokens: bool = False,
) -> list[Score]:
    tokenizer, objective = model.tokenizer, model.spec.objective
    refuse_if_labelled(model)
    if given and not model.spec.model.end_prompt:
        _warn_of_boundary(tokenizer, given, texts)
    ids_of = functools.partial(encode, tokenizer, special_tokens=special_tokens)
    prompt = [tokenizer.bos] * bos + model.spec.as_prompt(ids_of(given))
    both_ways = len(prompt) if len(prompt) > bos else 0  # Running text has no prompt.
    passages = []
    for ids in map(ids_of, texts) if special_tokens else tokenizer.tokenize_many(texts):
        first, *rest = [*prompt, *ids, *[tokenizer.eos] * eos] or [tokenizer.bos]
        passages.append(Passage(np.array(rest, np.int64), len(prompt[1:]), both_ways, first))
    windows = sliding_windows(model, stride=half_window(model))
    results = _by_passage(model, windows, passages, lambda b: objective.token_log_probs(model, b))
    if objective.masked and eos:  # It is there to be seen, and is none of the text's own tokens.
        results = [each[:-1] for each in results]
    return [
        Score(
            text=text,
            tokens=len(log_probs),
            log_prob=sum(log_probs, 0.0),
            zero_probability_tokens=log_probs.count(-np.inf),
            unknown_tokens=int((ids[unscored:] == tokenizer.unknown).sum()),
            pseudo=objective.masked,
            ids=tuple(ids[unscored:][: len(log_probs)].tolist()),
            log_probs=log_probs,
        )
        for text, (ids, unscored, *_), log_probs in zip(
            texts, passages, (tuple(each.tolist()) for each in results), strict=True
        )
    ]


def _warn_of_boundary(tokenizer: Tokenizer, given: str, texts: Sequence[str]) -> None:
    """Apart, a context and a text may have other tokens than with one space between them."""
    end = given[-_EDGE:]
    for start in dict.fromkeys(text[:_EDGE] for text in texts[:_CHECKED] if text):
        if end.endswith(" ") or start.startswith(" "):
            joined = f"{end.removesuffix(' ')} {start.removeprefix(' ')}"
            if tokenizer.encode(end) + tokenizer.encode(start) != tokenizer.encode(joined):
                fault = "has other tokens than in one text. Try the space on the other side of it."
                if end[-1] == start[0]:
                    fault = "has two spaces. Keep the one that starts the text."
                warnings.warn(
                    f"the boundary between the context {end[-12:]!r} and the text {start[:12]!r} "
                    + fault,
                    stacklevel=1,
                )
                return


def encodings(model: Network, texts: Sequence[str], *, last: bool) -> list[Tensor]:
    """For BOS and each token, or the `last` of them. A bidirectional encoder's end in EOS too."""
    spec, eos = model.spec, model.tokenizer.eos
    windows = sliding_windows(model, stride=half_window(model))
    if both_ways := spec.encoder.direction == "bidirectional":
        windows = attrs.evolve(windows, context=spec.model.context)
    encoded = model.tokenizer.tokenize_many(texts)
    inputs = ([*ids, eos] if both_ways else spec.as_prompt(ids) for ids in encoded)
    # The last input needs a target to stand before, and any will do.
    passages = [
        Passage(np.array([*ids, eos], np.int64), len(ids) * last, len(ids) + 1) for ids in inputs
    ]
    results = _by_passage(model, windows, passages, lambda b: b.pick(model.encode(b, pool=False)))
    return [each[0] if last else each for each in results]


def _by_passage(
    model: Network,
    windows: SlidingWindows,
    passages: Sequence[Passage],
    function: Callable[[Batch], Tensor],
) -> Sequence[Tensor]:
    """`function` gives a row for each scored position of a batch. They come back in text order."""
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
