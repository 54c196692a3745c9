"""The laws on which a model's held-out figures rest, checked on that model and its own text."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lmloom._api.model import Model
from lmloom._devkit.laws.causality import evaluation_length, repeated, require_causal_model
from lmloom._devkit.laws.law import Violation, require
from lmloom._devkit.laws.tokenizers import SEEN, UNSEEN
from lmloom._errors import LmloomError
from lmloom._inference.windows import Passage, sliding_windows
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.data import ExampleData
from lmloom._interfaces.objective import perplexity
from lmloom._interfaces.tokenizer import Tokenizer, utf8
from lmloom._model.network import inference
from lmloom._runtime.devices import RNG_LOCK, seeded

_TOLERANCE = 1e-3
_ROWS, _EXAMPLES = 256, 4
_SHARPER = (1, 3, 10)  # times the logits, which grow as a model trains


def faults_of(model: Model) -> dict[str, str]:
    """A counter-example under the name of each broken law, and of each false figure."""
    spec, tokenizer = model.spec, model.tokenizer
    predicts_text = spec.head.outputs == "tokens" and not spec.objective.masked
    with warnings.catch_warnings(action="ignore"):
        text = _first_ids(model, 2 * evaluation_length(model) + 2)
        checks: dict[str, Callable[[], None]] = {}
        if predicts_text:
            checks["causal"] = lambda: require_causal_model(model, text)
        if not spec.head.has_own_loss:
            checks["simplex"] = lambda: _require_simplex(model, text)
        if tokenizer.lossless:
            checks["round-trip"] = lambda: _require_round_trip(tokenizer, _texts(model))
        faults = {}
        for name, check in checks.items():
            try:
                check()
            except Violation as violation:
                faults[name] = str(violation)
        if predicts_text and spec.objective.answers == 1:
            faults |= _false_figures(model, text)
    return faults


def _texts(model: Model) -> Iterator[str]:
    """Those of the validation split."""
    if not isinstance(model.spec.data, ExampleData):
        yield from model.passages()
        return
    for example in model.examples():
        pieces = (*example.texts, *example.targets)
        yield from (piece for piece in pieces if isinstance(piece, str))


def _first_ids(model: Model, count: int) -> list[int]:
    ids = itertools.chain.from_iterable(map(model.tokenizer.encode, _texts(model)))
    return [model.tokenizer.bos, *map(int, itertools.islice(ids, count - 1))]


def _require_round_trip(tokenizer: Tokenizer, own: Iterable[str]) -> None:
    for text in itertools.chain(own, SEEN, UNSEEN):
        with contextlib.suppress(LmloomError):  # A tokenizer may refuse what it has never seen.
            (ids,) = tokenizer.tokenize_many([text])
            given, back = utf8(text), tokenizer.decode_bytes(ids)
            if back != given:
                pairs = enumerate(itertools.zip_longest(given, back))
                start = next(place for place, (one, other) in pairs if one != other)
                near = slice(max(start - 10, 0), start + 20)
                raise Violation(f"{given[near]!r} comes back as {back[near]!r}")


def _require_simplex(model: Model, text: Sequence[int]) -> None:
    """A sum that is not a number shows in the figure itself, and flatters nobody."""
    ids = repeated(text, (1, min(evaluation_length(model), _ROWS))).to(model.device)
    with inference(model):
        logits = model.logits(model.advance(ids)[0][0])
        for scale in _SHARPER:
            sums = model.spec.projection.log_probs(scale * logits).double().exp().sum(-1)
            for total in sums[sums.isfinite()].tolist():
                require(abs(total - 1) < _TOLERANCE, f"its probabilities sum to {total:.4g}")


def _held_out_batch(model: Model, text: Sequence[int]) -> Batch:
    """As validation makes it, with whatever else an objective expects of one."""
    if isinstance(model.spec.data, ExampleData):
        return model.batch([*itertools.islice(model.examples(), _EXAMPLES)])
    passage = Passage(np.array([*text[1:], model.tokenizer.eos]))
    return next(sliding_windows(model).batches([passage])).to(model.device)


def _false_figures(model: Model, text: Sequence[int]) -> dict[str, str]:
    """Those that the objective and the projection report, beside the plain formulas."""
    objective, projection = model.spec.objective, model.spec.projection
    batch = _held_out_batch(model, text)
    targets = batch.pick(batch.targets)

    def right_and_norm(logits: torch.Tensor, rows: slice) -> torch.Tensor:
        log_probs = projection.log_probs(logits)
        right = log_probs.gather(-1, targets[rows, None])[:, 0]
        return torch.stack([right, log_probs.exp().square().sum(-1)], dim=1)

    with inference(model), RNG_LOCK, seeded(0, model.device):  # A part may draw random numbers.
        hidden = batch.pick(model.encode(batch))
        right, squares = model.map_logits(hidden, right_and_norm).double().unbind(1)
    with inference(model), RNG_LOCK, seeded(0, model.device):
        measured = objective.measure(model, batch)
    sums: dict[str, Any] = {
        k: each if isinstance(each, list) else float(each) for k, each in measured.items()
    }
    tokens, nats = len(targets), -float(right.sum())
    totals = {"tokens": tokens, "bytes": 3 * tokens, "words": 2 * tokens}  # Any counts will do.
    reported = objective.figures(totals | sums)
    reported |= projection.figures(sums) if "rows" in sums else {}
    plain = {
        "loss": nats / tokens,
        "perplexity": perplexity(nats / tokens),
        "word_perplexity": perplexity(nats / totals["words"]),
        "bits_per_byte": nats / math.log(2) / totals["bytes"],
        "sparsemax_score": float((right.exp() + (1 - squares) / 2).mean()),
    }
    return {
        name: f"it reports {reported[name]:.6g} where its probabilities give {value:.6g}"
        for name, value in plain.items()
        if name in reported and not math.isclose(reported[name], value, rel_tol=1e-4, abs_tol=1e-5)
    }
