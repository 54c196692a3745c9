"""The laws on which a model's held-out figures rest, checked on that model and its own text."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import lmloom
from lmloom_devkit.laws import Violation, require, require_same
from lmloom_devkit.models import add_noise, windows
from lmloom_devkit.tokenizers import SEEN, UNSEEN

_LONGEST_IN_TRAINING, _LONGEST_EXAMPLE, _BATCH = 256, 1024, 2048  # tokens
_WATCHED_SYMBOLS, _WATCHED_POSITIONS, _EXAMPLES = 256, 256, 4
_BOUND_TOKENS, _BOUND_NOISE = 8192, 0.9


def figure_faults(model: lmloom.Model) -> dict[str, str]:
    """Give a counter-example under the name of each broken law, and of each false figure."""
    spec, faults = model.spec, {}
    predicts_text = spec.head.outputs == "tokens" and not spec.objective.masked
    with warnings.catch_warnings(action="ignore"):
        ids = itertools.chain.from_iterable(map(model.tokenizer.encode, _validation_texts(model)))
        first = itertools.islice(ids, 2 * _evaluation_length(model) + 1)
        text = [model.tokenizer.bos, *map(int, first)]
        for name, applies, check in (
            ("causal", predicts_text, require_causal_model),
            ("simplex", not spec.head.has_own_loss, _require_simplex),
            ("round-trip", model.tokenizer.lossless, _require_round_trip),
        ):
            try:
                if applies:
                    check(model, text)
            except Violation as violation:
                faults[name] = str(violation)
        if spec.objective.upper_bound:
            faults |= false_bound(model)
        elif predicts_text and spec.objective.answers == 1:
            faults |= _false_figures(model, text)
    return faults


def _validation_texts(model: lmloom.Model) -> Iterator[str]:
    if not isinstance(model.spec.data, lmloom.ExampleData):
        yield from model.passages()
        return
    for example in model.examples():
        pieces = (*example.texts, *example.targets)
        yield from (piece for piece in pieces if isinstance(piece, str))


def _evaluation_length(model: lmloom.Network) -> int:
    context = model.spec.model.context
    if isinstance(model.spec.data, lmloom.ExampleData) or model.spec.data is None:
        return min(context, _LONGEST_EXAMPLE)
    # A recurrent model is evaluated in pieces far longer than any that it has learned from.
    return max(context, _LONGEST_IN_TRAINING) if model.spec.encoder.recurrent else context


def _repeated(text: Sequence[int], shape: tuple[int, int]) -> Tensor:
    """Lay out the text row after row, as often as it takes to fill the shape."""
    return torch.tensor(text)[torch.arange(math.prod(shape)) % len(text)].view(shape)


# No output may depend on a later token


def require_causal(outputs: Callable[[Tensor, bool], Tensor], ids: Tensor, training: bool) -> None:
    """`outputs(ids, training)` is [rows, time, features], and draws the same numbers each time."""
    length, before = ids.shape[1], outputs(ids, training)
    mode = "training" if training else "evaluation"
    for t in dict.fromkeys(t for t in (length - 1, 5, 1, length // 2 + 1) if 0 < t < length):
        changed = torch.cat([ids[:, :t], (ids[:, t:] == 0).long()], dim=1)
        story = f"in {mode}, [row, time, feature] after changing the tokens from time {t}"
        require_same(f"{story} in every row", before[:, :t], outputs(changed, training)[:, :t])


def require_causal_model(model: lmloom.Network, text: Sequence[int] = ()) -> None:
    """Look for a leak with its own weights on `text`, and with noisy weights on random ids.

    The rows are as long as those of evaluation, since a leak may need the distance.
    """
    if model.spec.encoder.direction == "bidirectional":
        return
    shape = 2, _evaluation_length(model)
    random = torch.randint(model.tokenizer.size, shape, generator=torch.Generator().manual_seed(0))
    _require_no_leak(model, _repeated(text, shape) if text else random)
    with _weights_restored(model):
        add_noise(model)
        _require_no_leak(model, random)


@contextlib.contextmanager
def _weights_restored(model: lmloom.Network) -> Iterator[None]:
    originals = [parameter.detach().to("cpu", copy=True) for parameter in model.parameters()]
    try:
        yield
    finally:
        for parameter, original in zip(model.parameters(), originals, strict=True):
            parameter.detach().copy_(original)


def _require_no_leak(model: lmloom.Network, ids: Tensor) -> None:
    spec = model.spec

    def watched(logits: Tensor, rows: slice) -> Tensor:
        kept = logits[:, :_WATCHED_SYMBOLS].clone()
        return torch.cat([kept, spec.projection.log_probs(logits).exp()[:, :_WATCHED_SYMBOLS]], 1)

    @torch.no_grad()
    def outputs(ids: Tensor, training: bool) -> Tensor:
        """Go the way of evaluation, on which the head and the projection could leak too."""
        ids = ids.to(model.device)
        with lmloom.testing.repeatable(model):
            model.train(training)
            if spec.head.outputs != "tokens":
                return model.advance(ids)[0].cpu()
            hidden = model.encode(lmloom.Batch(ids=ids, targets=ids.roll(-1, 1)))
            return model.map_logits(hidden.flatten(0, 1), watched).view(*ids.shape, -1).cpu()

    require_causal(outputs, ids, training=False)
    require_causal(outputs, ids[:, : min(spec.window, _LONGEST_IN_TRAINING)], training=True)
    # In evaluation, the next row of a batch holds the text that comes next.
    changed = torch.cat([ids[:1], (ids[1:] == 0).long()])
    story = "in evaluation, [time, feature] after changing the tokens of the next row"
    require_same(story, outputs(ids, False)[0], outputs(changed, False)[0])


# The figures are those of the text and of true probabilities


def _require_round_trip(model: lmloom.Model, _: Sequence[int]) -> None:
    for text in itertools.chain(_validation_texts(model), SEEN, UNSEEN):
        with contextlib.suppress(lmloom.LmloomError):  # It may refuse what it has never seen.
            (ids,) = model.tokenizer.tokenize_many([text])
            given, back = text.encode(errors="surrogateescape"), model.tokenizer.decode_bytes(ids)
            if back != given:
                pairs = enumerate(itertools.zip_longest(given, back))
                start = next(place for place, (one, other) in pairs if one != other)
                near = slice(max(start - 10, 0), start + 20)
                raise Violation(f"{given[near]!r} comes back as {back[near]!r}")


def _require_simplex(model: lmloom.Model, text: Sequence[int]) -> None:
    """A sum that is not a number shows in the figure itself, and flatters nobody."""
    ids = _repeated(text, (1, min(_evaluation_length(model), _WATCHED_POSITIONS)))
    with lmloom.inference(model):
        logits = model.logits(model.advance(ids.to(model.device))[0][0])
        for scale in (1, 3, 10):  # Logits grow as a model trains.
            sums = model.spec.projection.log_probs(scale * logits).double().exp().sum(-1)
            for total in sums[sums.isfinite()].tolist():
                require(abs(total - 1) < 1e-3, f"its probabilities sum to {total:.4g}")


def _held_out_batch(model: lmloom.Model, text: Sequence[int]) -> lmloom.Batch:
    if isinstance(model.spec.data, lmloom.ExampleData):
        return model.batch([*itertools.islice(model.examples(), _EXAMPLES)])
    length = _evaluation_length(model)
    spans = [(start, start + length) for start in range(0, len(text), length)]
    return windows([*text, model.tokenizer.eos], spans[: _BATCH // length or 1]).to(model.device)


def _false_figures(model: lmloom.Model, text: Sequence[int]) -> dict[str, str]:
    """Compare the figures that the objective and the projection report with the plain formulas."""
    objective, projection = model.spec.objective, model.spec.projection
    batch = _held_out_batch(model, text)
    targets = batch.pick(batch.targets)

    def right_and_norm(logits: Tensor, rows: slice) -> Tensor:
        log_probs = projection.log_probs(logits)
        right = log_probs.gather(-1, targets[rows, None])[:, 0]
        return torch.stack([right, log_probs.exp().square().sum(-1)], dim=1)

    with lmloom.inference(model), lmloom.testing.repeatable(model):
        hidden = batch.pick(model.encode(batch))
        right, squares = model.map_logits(hidden, right_and_norm).double().unbind(1)
    with lmloom.inference(model), lmloom.testing.repeatable(model):
        measured = objective.measure(model, batch)
    sums: dict[str, Any] = {
        name: total if isinstance(total, list) else float(total) for name, total in measured.items()
    }
    tokens, nats = len(targets), -right.sum()
    totals = {"tokens": tokens, "bytes": 3 * tokens, "words": 2 * tokens}  # Any counts will do.
    reported = objective.figures(totals | sums)
    reported |= projection.figures(sums) if "rows" in sums else {}
    plain = {
        "loss": nats / tokens,
        "perplexity": (nats / tokens).exp(),
        "word_perplexity": (nats / totals["words"]).exp(),
        "bits_per_byte": nats / math.log(2) / totals["bytes"],
        "sparsemax_score": (right.exp() + (1 - squares) / 2).mean(),
    }
    return {
        name: f"it reports {reported[name]:.6g} where its probabilities give {value:.6g}"
        for name, value in plain.items()
        if name in reported and not math.isclose(reported[name], value, rel_tol=1e-4, abs_tol=1e-5)
    }


def false_bound(model: lmloom.Network) -> dict[str, str]:
    """No model beats ln(symbols) on random tokens, so no true bound on its loss does.

    The model's own weights would show a leak, and weights of zero a term that is left out.
    """
    spec, size = model.spec, model.tokenizer.size
    length = min(spec.targets_in(spec.model.context), _LONGEST_IN_TRAINING)
    ids = torch.randint(size, (_BOUND_TOKENS + 1,), generator=torch.Generator().manual_seed(0))
    spans = [(start, start + length) for start in range(0, _BOUND_TOKENS - length + 1, length)]
    batch, tokens = windows(ids.tolist(), spans).to(model.device), len(spans) * length

    def reported() -> dict[str, Any]:
        sums: dict[str, Any] = {"tokens": tokens, "bytes": tokens, "words": tokens}
        with lmloom.inference(model), lmloom.testing.repeatable(model):
            for part in batch.split(max(_BATCH // length, 1)):
                for name, value in spec.objective.measure(model, part).items():
                    own = value if isinstance(value, list) else float(value)
                    sums[name] = sums[name] + own if name in sums else own
        return spec.objective.figures(sums)

    found = [reported()]
    with _weights_restored(model):
        for parameter in model.parameters():
            parameter.detach().zero_()
        found.append(reported())
    nats = _BOUND_NOISE * math.log(size)
    least = {"loss": nats, "bits_per_byte": nats / math.log(2)}
    least |= dict.fromkeys(("perplexity", "word_perplexity"), math.exp(nats))
    return {
        name: f"it reports {figures[name]:.4g} on random tokens, which no upper bound can"
        for figures in found
        for name in least
        if figures.get(name, math.inf) < least[name]
    }
