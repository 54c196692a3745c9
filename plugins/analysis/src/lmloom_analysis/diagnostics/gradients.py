"""How far back in time does a token's loss reach?"""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import lmloom
from lmloom_analysis import plots
from lmloom_analysis.diagnostics import texts


def gradients(
    model: lmloom.Model, files: texts.Files = None, *, length: int = 64, samples: int = 32
) -> dict[str, Any]:
    """`norms[d]` is the mean norm of the gradient of a loss, at the input d steps before its own.

    `rate` is the factor by which it changes with each step back, from a straight line through the
    logarithms. The text is `files`, the validation split or, without either, the model's own.
    """
    texts.refuse_unless_writer(model, "gradients")
    texts.refuse_unless_positive(length=length, samples=samples)
    length = texts.reach(model, length)
    source, documents = _documents(model, files, length, samples)
    stream = (token for ids in documents for token in (*ids, model.tokenizer.eos))
    ids = torch.tensor([model.tokenizer.bos, *itertools.islice(stream, length * samples)])
    if len(ids) == 1:
        raise lmloom.LmloomError(f"there is no text in {files}")
    length = min(length, len(ids) - 1)
    windows = ids.unfold(0, length + 1, length).to(model.device)
    norms = torch.cat([_norms(model, some) for some in windows.split(8)]).mean(0).flip(0).tolist()
    return {"source": source, "samples": len(windows), "rate": _rate(norms), "norms": norms}


def _documents(
    model: lmloom.Model, files: texts.Files, length: int, samples: int
) -> tuple[str, Iterable[Iterable[int]]]:
    try:
        return "files" if files else "validation", texts.documents(model, files)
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


def plot(data: Mapping[str, Any]) -> Figure:
    norms = data["norms"]
    scale = {"yscale": "log"} if any(0 < norm < math.inf for norm in norms) else {}
    line = plots.Line("", range(len(norms)), [norm or math.nan for norm in norms])
    return plots.curves(plots.Panel("steps back in time", "norm of the gradient", [line], scale))
