"""What `lmloom inspect` finds out about one model. Each function returns data, and has a plot."""

import itertools
import math
import os
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import lmloom
from lmloom_analysis import plots

MEASURES = {"entropy": "entropy, nats", "surprisal": "surprisal, nats", "repetition": "repetition"}
PROMPT = 4  # true tokens that both start from
NGRAM = 4  # A token repeats if it completes so many that have come in that order before.
MOST_SAMPLES = 100_000

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


def tightness(
    model: lmloom.Model,
    *,
    prompt: str = "",
    samples: int = 64,
    max_tokens: int = 128,
    seed: int = 0,
    decoder: lmloom.Decoder | str = "default",
    **options: Any,
) -> dict[str, Any]:
    """Find out whether probability leaks to endless strings.

    The `verdict` is "tight" or "not-guaranteed", with its `reason`. `ended[n]` is the share of
    samples that EOS has ended within n + 1 steps. `decoder` and `options` are those of `generate`.
    """
    _refuse_unless_writer(model, "tightness")
    _refuse_unless_positive(samples=samples, max_tokens=max_tokens)
    drawn = model.generate(
        [prompt] * samples,
        max_tokens=max_tokens,
        seed=seed,
        decoder=decoder,
        model_defaults=False,
        **options,
    )
    lengths = Counter(len(sample.ids) for sample in drawn if sample.finish == "eos")
    ended = [
        count / samples for count in itertools.accumulate(lengths[n] for n in range(max_tokens))
    ]
    if isinstance(decoder, str):
        chosen = lmloom.get("decoder", decoder)(**options)
    else:
        chosen = attrs.evolve(decoder, **options) if options else decoder  # type: ignore[misc]
    return _theory(model, chosen) | {"samples": samples, "ended": ended}


@torch.no_grad()
def _theory(model: lmloom.Model, decoder: lmloom.Decoder) -> dict[str, Any]:
    """Bound the probability of EOS from below.

    If no vector that meets the output matrix is longer than z, the logit of a symbol y exceeds that
    of EOS by at most z * |e(y) - e(EOS)| + b(y) - b(EOS). Where the projection and the decoder turn
    that into a bound on the odds, EOS has some least probability at every step, so all samples end.
    """
    matrix, eos, z = model.output_matrix, model.tokenizer.eos, model.bound()
    distances = torch.cat([(rows - matrix[eos]).norm(dim=1).cpu() for rows in matrix.split(4096)])
    gaps = torch.where(distances > 0, z * distances.double(), 0)
    bias = model.head.bias
    if bias is not None:
        gaps += (bias - bias[eos]).cpu()
    projected = model.spec.projection.log_odds_bound(gaps)
    decoded = decoder.log_odds_bound(projected)
    projection, decoding = (lmloom.as_table(p)["type"] for p in (model.spec.projection, decoder))
    obstacles = {
        "the encoder's outputs have no known bound, so the logit of EOS may fall ever further "
        "behind": not gaps.isfinite().all(),
        f"{projection} has weights of its own between the encoder and the logits": model.projection,
        f"{projection} promises EOS no least probability": not projected.isfinite().all(),
        f"{decoding} has a loop of its own": decoder.has_own_loop,
        f"with these options, {decoding} may pass over EOS for ever": not decoded.isfinite().all(),
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    log_bound = -math.inf if obstacle else -decoded.logsumexp(0).item()
    return {
        "verdict": "not-guaranteed" if obstacle else "tight",
        "reason": obstacle
        or f"the encoder is bounded, so {projection} leaves EOS a least probability at every step",
        "distance_from_eos": distances.max().item(),
        "encoder_bound": z,
        "eos_lower_bound": math.exp(log_bound),
        "log_eos_lower_bound": log_bound,
    }


def plot_tightness(data: Mapping[str, Any]) -> Figure:
    steps = range(1, len(data["ended"]) + 1)
    lines = [plots.Line(f"measured on {data['samples']:,} samples", steps, data["ended"])]
    if data["verdict"] == "tight":
        least = [1 - (1 - data["eos_lower_bound"]) ** step for step in steps]
        lines.append(plots.Line("guaranteed", steps, least))
    return plots.curves(
        plots.Panel("length", "share that has ended", lines, {"ylim": (-0.03, 1.03)})
    )


def gradients(
    model: lmloom.Model, files: Files = None, *, length: int = 64, samples: int = 32
) -> dict[str, Any]:
    """`norms[d]` is the mean norm of the gradient of a loss, at the input d steps before its own.

    `rate` is the factor by which it changes with each step back, from a straight line through the
    logarithms. The text is `files`, the validation split or, without either, the model's own.
    """
    _refuse_unless_writer(model, "gradients")
    _refuse_unless_positive(length=length, samples=samples)
    length = _reach(model, length)
    source, documents = _text_to_read(model, files, length, samples)
    stream = (token for ids in documents for token in (*ids, model.tokenizer.eos))
    ids = torch.tensor([model.tokenizer.bos, *itertools.islice(stream, length * samples)])
    if len(ids) == 1:
        raise lmloom.LmloomError(f"there is no text in {files}")
    length = min(length, len(ids) - 1)
    windows = ids.unfold(0, length + 1, length).to(model.device)
    norms = torch.cat([_norms(model, some) for some in windows.split(8)]).mean(0).flip(0).tolist()
    return {"source": source, "samples": len(windows), "rate": _rate(norms), "norms": norms}


def _text_to_read(
    model: lmloom.Model, files: Files, length: int, samples: int
) -> tuple[str, Iterable[Iterable[int]]]:
    try:
        return "files" if files else "validation", _documents(model, files)
    except lmloom.LmloomError:
        if files:
            raise
        drawn = model.generate([""] * samples, max_tokens=length, seed=0, model_defaults=False)
        return "samples", [sample.ids for sample in drawn]


def _norms(model: lmloom.Model, windows: Tensor) -> Tensor:
    """[windows, time]. In float64, as the squares of a vanishing gradient are soon too small."""
    inputs: list[Tensor] = []

    def cut(module: nn.Module, arguments: object, vectors: Tensor) -> Tensor:
        inputs.append(vectors.detach().requires_grad_())
        return inputs[0]

    with (
        lmloom.inference(model),
        torch.enable_grad(),
        torch.backends.cudnn.flags(enabled=False),  # Its recurrences go backward in training only.
        model.embedding_site.register_forward_hook(cut),
    ):
        hidden, _ = model.advance(windows[:, :-1])
        loss = model.spec.projection.loss(model.logits(hidden[:, -1]), windows[:, -1])
        (gradient,) = torch.autograd.grad(loss.sum(), inputs)
    norms: Tensor = gradient.cpu().double().norm(dim=-1)
    return norms


def _rate(norms: list[float]) -> float | None:
    """The last input has a direct path to the loss, and is left out."""
    points = [(d, math.log(norm)) for d, norm in enumerate(norms) if d and 1e-35 < norm < math.inf]
    if len(points) < 2:
        return None
    return math.exp(statistics.linear_regression(*zip(*points, strict=True)).slope)


def plot_gradients(data: Mapping[str, Any]) -> Figure:
    norms = data["norms"]
    scale = {"yscale": "log"} if any(0 < norm < math.inf for norm in norms) else {}
    line = plots.Line("", range(len(norms)), [norm or math.nan for norm in norms])
    return plots.curves(plots.Panel("steps back in time", "norm of the gradient", [line], scale))


def exposure(
    model: lmloom.Model,
    files: Files = None,
    *,
    length: int = 48,
    samples: int = 64,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """Measure a model after `true` text and after its `own`, from the same few true tokens on.

    Both have by position the mean `entropy` of the prediction, the `surprisal` of the token that
    came, the share of `repetition`, and the `counts` of samples that got so far. `options` are for
    `generate`.
    """
    _refuse_unless_writer(model, "exposure")
    _refuse_unless_positive(length=length, samples=samples)
    if model.spec.model.end_prompt:
        raise lmloom.LmloomError("exposure needs a model that continues text, and this one answers")
    size, tokenizer = _reach(model, PROMPT + length), model.tokenizer
    given = min(PROMPT, size - 1)
    windows = (
        ids[start : start + size]
        for ids in _documents(model, files)
        for start in range(0, len(ids) - given, size)
    )
    true = list(itertools.islice(windows, samples))
    if not true:
        raise lmloom.LmloomError(f"exposure needs a text of more than {given} tokens")
    # Bytes, as a prompt may start or end inside a character.
    prompts = [tokenizer.decode_bytes(row[:given]).decode(errors="surrogateescape") for row in true]
    drawn = model.generate(
        prompts, max_tokens=size - given, seed=seed, model_defaults=False, **options
    )
    starts = [tokenizer.encode(prompt) for prompt in prompts]
    own = [(start, list(sample.ids)) for start, sample in zip(starts, drawn, strict=True)]
    return {
        "true": _by_position(model, [(row[:given], row[given:]) for row in true]),
        "own": _by_position(model, own),
    }


def _by_position(
    model: lmloom.Model, rows: Sequence[tuple[list[int], list[int]]]
) -> dict[str, list[float]]:
    """Each row is a prompt and what follows it."""
    whole = [(prompt + rest)[: _reach(model, len(prompt + rest))] for prompt, rest in rows]
    found = [
        measured
        for start in range(0, len(rows), 16)
        for measured in _measure(model, whole[start : start + 16])
    ]
    after = [measured[len(prompt) :] for measured, (prompt, _) in zip(found, rows, strict=True)]
    table = torch.nn.utils.rnn.pad_sequence(after, padding_value=math.nan)  # [time, rows, measure]
    means = dict(zip(MEASURES, table.nanmean(1).T.tolist(), strict=True))
    return means | {"counts": (~table[..., 0].isnan()).sum(1).tolist()}


def _measure(model: lmloom.Model, rows: Sequence[list[int]]) -> Sequence[Tensor]:
    """[time, measure] for each row."""
    bos, eos = model.tokenizer.bos, model.tokenizer.eos
    batch = lmloom.Batch.from_rows([[bos, *(row or [eos])] for row in rows]).to(model.device)
    targets = batch.pick(batch.targets)

    def nats(logits: Tensor, some: slice) -> Tensor:
        log_probs = model.spec.projection.log_probs(logits)
        entropy = torch.special.entr(log_probs.exp()).sum(-1, keepdim=True)
        return torch.cat([entropy, -log_probs.gather(-1, targets[some, None])], -1)

    with lmloom.inference(model):
        values = model.map_logits(batch.pick(model.encode(batch)), nats).cpu()
    return [
        torch.column_stack([nats_of_row[: len(row)], torch.tensor(_repeats(row))])
        for row, nats_of_row in zip(
            rows, values.split(batch.real_mask.sum(1).tolist()), strict=True
        )
    ]


def _repeats(ids: Sequence[int]) -> list[float]:
    first: dict[tuple[int, ...], int] = {}
    endings = (tuple(ids[max(end - NGRAM, 0) : end]) for end in range(1, len(ids) + 1))
    return [float(first.setdefault(ending, i) < i) for i, ending in enumerate(endings)]


def plot_exposure(data: Mapping[str, Any], measures: Sequence[str] = tuple(MEASURES)) -> Figure:
    def line(source: str, measure: str) -> plots.Line:
        values = data[source][measure]
        return plots.Line(f"after {source} text", range(1, len(values) + 1), values)

    return plots.curves(
        *(plots.Panel("position", MEASURES[m], [line("true", m), line("own", m)]) for m in measures)
    )


def neighbors(
    model: lmloom.Model,
    symbol: str | None = None,
    *,
    given: str | None = None,
    top: int = 10,
    space: Literal["input", "output"] | None = None,
) -> dict[str, Any]:
    """The `neighbors` of one `symbol`, or of the vector of a `given` context, even an empty one.

    The `space` is that of the output matrix, where contexts lie too, or that of the embedding.
    """
    _refuse_unless_positive(top=top)
    tokens, tokenizer = model.spec.head.outputs == "tokens", model.tokenizer
    space = space or ("output" if tokens else "input")
    if symbol is not None and given is not None:
        raise lmloom.LmloomError("give a symbol or a context, not both")
    if space == "output" and not tokens:
        raise lmloom.LmloomError("this model's outputs are not symbols. Use the input space.")
    with lmloom.inference(model):
        matrix = model.output_matrix if space == "output" else _input_matrix(model)
        own = None if symbol is None else _id_of(tokenizer, symbol)
        if own is None:
            _refuse_unless_writer(model, "a context's vector")
            if space == "input":
                raise lmloom.LmloomError("a context lies in the output space")
            hidden = model.encodings(given or "", last=True).to(model.device)
        vector = model.head.transform(hidden) if own is None else matrix[own]
        similarities = F.normalize(matrix, dim=1) @ F.normalize(vector, dim=0)
    nearest = [
        i
        for i in similarities.argsort(descending=True, stable=True)[: top + 1].tolist()
        if i != own
    ]
    return {
        "query": given or "" if own is None else tokenizer.spelling(own),
        "space": space,
        "neighbors": [
            {"id": i, "text": tokenizer.spelling(i), "similarity": similarities[i].item()}
            for i in nearest[:top]
        ],
    }


def _id_of(tokenizer: lmloom.Tokenizer, symbol: str) -> int:
    """Find a symbol as typed or, failing that, after the space that most words have."""
    for ids in map(tokenizer.encode, (symbol, f" {symbol}")):
        if symbol and len(ids) == 1 and ids[0] != tokenizer.unknown:
            return ids[0]
    pieces = [tokenizer.spelling(i) for i in tokenizer.encode(symbol)]
    raise lmloom.LmloomError(
        f"{symbol!r} is no single symbol, but {pieces}. Name one symbol, or give it as a context."
    )


def plot_neighbors(data: Mapping[str, Any]) -> Figure:
    rows = [(repr(near["text"]), {"mean": near["similarity"]}) for near in data["neighbors"]]
    return plots.dots((f"cosine similarity to {data['query']!r}", rows))


def _input_matrix(model: lmloom.Model) -> Tensor:
    matrix = getattr(model.embedding, "weight", None)
    if not isinstance(matrix, Tensor):
        raise lmloom.LmloomError("this embedding has no `weight`, with a vector for each symbol")
    return matrix


def _refuse_unless_writer(model: lmloom.Model, diagnostic: str) -> None:
    if model.spec.head.outputs != "tokens" or model.spec.objective.masked:
        raise lmloom.LmloomError(f"{diagnostic} is about models that predict the next token")


def _refuse_unless_positive(**options: int) -> None:
    for name, number in options.items():
        if number < 1:
            raise lmloom.LmloomError(f"{name} must be at least 1, got {number}")
        if name == "samples" and number > MOST_SAMPLES:
            raise lmloom.LmloomError(f"samples must be at most {MOST_SAMPLES:,}, got {number:,}")


def _reach(model: lmloom.Model, tokens: int) -> int:
    """As many of `tokens` as one pass can take."""
    return tokens if model.spec.encoder.recurrent else min(tokens, model.spec.model.context)


def _documents(model: lmloom.Model, files: Files) -> Iterator[list[int]]:
    return map(model.tokenizer.encode, model.passages(files))
