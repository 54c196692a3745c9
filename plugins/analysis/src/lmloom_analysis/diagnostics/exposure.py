"""The cost of teacher forcing: a model after true text, and after its own."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import lmloom
from lmloom_analysis import plots
from lmloom_analysis.diagnostics import texts

MEASURES = {"entropy": "entropy, nats", "surprisal": "surprisal, nats", "repetition": "repetition"}
PROMPT = 4  # true tokens that both start from
NGRAM = 4  # A token repeats if it completes so many that have come in that order before.


def exposure(
    model: lmloom.Model,
    files: texts.Files = None,
    *,
    length: int = 48,
    samples: int = 64,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """For `true` text and the model's `own`, by position after the same few true tokens.

    Each has the mean `entropy` of the prediction, the `surprisal` of the token that came, the share
    of `repetition`, and the `counts` of samples that got so far. `options` are for `generate`.
    """
    texts.refuse_unless_writer(model, "exposure")
    texts.refuse_unless_positive(length=length, samples=samples)
    if model.spec.model.end_prompt:
        raise lmloom.LmloomError("exposure needs a model that continues text, and this one answers")
    size, tokenizer = texts.reach(model, PROMPT + length), model.tokenizer
    given = min(PROMPT, size - 1)
    windows = (
        ids[start : start + size]
        for ids in texts.documents(model, files)
        for start in range(0, len(ids) - given, size)
    )
    if not (true := list(itertools.islice(windows, samples))):
        raise lmloom.LmloomError(f"exposure needs a text of more than {given} tokens")
    # Bytes, as a prompt may start or end inside a character.
    prompts = [tokenizer.decode_bytes(row[:given]).decode(errors="surrogateescape") for row in true]
    drawn = model.generate(
        prompts, max_tokens=size - given, seed=seed, model_defaults=False, **options
    )
    starts = [tokenizer.encode(prompt) for prompt in prompts]
    own = [(start, list(each.ids)) for start, each in zip(starts, drawn, strict=True)]
    return {
        "true": _by_position(model, [(row[:given], row[given:]) for row in true]),
        "own": _by_position(model, own),
    }


def _by_position(
    model: lmloom.Model, rows: Sequence[tuple[list[int], list[int]]]
) -> dict[str, list[float]]:
    """Each row is a prompt and what follows it."""
    whole = [(prompt + rest)[: texts.reach(model, len(prompt + rest))] for prompt, rest in rows]
    found = [
        each
        for start in range(0, len(rows), 16)
        for each in _measure(model, whole[start : start + 16])
    ]
    after = [each[len(prompt) :] for each, (prompt, _) in zip(found, rows, strict=True)]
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
        torch.column_stack([each[: len(row)], torch.tensor(_repeats(row))])
        for row, each in zip(rows, values.split(batch.real_mask.sum(1).tolist()), strict=True)
    ]


def _repeats(ids: Sequence[int]) -> list[float]:
    first: dict[tuple[int, ...], int] = {}
    endings = (tuple(ids[max(end - NGRAM, 0) : end]) for end in range(1, len(ids) + 1))
    return [float(first.setdefault(ending, i) < i) for i, ending in enumerate(endings)]


def plot(data: Mapping[str, Any], measures: Sequence[str] = tuple(MEASURES)) -> Figure:
    def line(source: str, measure: str) -> plots.Line:
        values = data[source][measure]
        return plots.Line(f"after {source} text", range(1, len(values) + 1), values)

    return plots.curves(
        *(plots.Panel("position", MEASURES[m], [line("true", m), line("own", m)]) for m in measures)
    )
