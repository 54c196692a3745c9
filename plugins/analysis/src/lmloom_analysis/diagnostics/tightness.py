"""Does probability leak to endless strings?

If no vector that meets the output matrix is longer than z, the logit of a symbol y exceeds that of
EOS by at most z * |e(y) - e(EOS)| + b(y) - b(EOS). Where the projection and the decoder turn that
into a bound on the odds, EOS has some least probability at every step, and all samples end.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from matplotlib.figure import Figure

import lmloom
from lmloom_analysis import plots
from lmloom_analysis.diagnostics.texts import refuse_unless_positive, refuse_unless_writer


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
    """The `verdict`, "tight" or "not-guaranteed", with its `reason`, and a measurement beside it.

    `ended[n]` is the share of samples that EOS has ended within n + 1 steps. `decoder` and its
    `options` are those of `generate`.
    """
    refuse_unless_writer(model, "tightness")
    refuse_unless_positive(samples=samples, max_tokens=max_tokens)
    drawn = model.generate(
        [prompt] * samples,
        max_tokens=max_tokens,
        seed=seed,
        decoder=decoder,
        model_defaults=False,
        **options,
    )
    lengths = Counter(len(each.ids) for each in drawn if each.finish == "eos")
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
    matrix, eos, z = model.output_matrix, model.tokenizer.eos, model.bound()
    distances = torch.cat([(rows - matrix[eos]).norm(dim=1).cpu() for rows in matrix.split(4096)])
    gaps = torch.where(distances > 0, z * distances.double(), 0)
    if (bias := model.head.bias) is not None:
        gaps += (bias - bias[eos]).cpu()
    projected = model.spec.projection.log_odds_bound(gaps)
    decoded = decoder.log_odds_bound(projected)
    projection, decoding = (lmloom.as_table(p)["type"] for p in (model.spec.projection, decoder))
    obstacles = {
        "the encoder's outputs have no known bound, so the logit of EOS may fall ever further "
        "behind": not gaps.isfinite().all(),
        f"{projection} has weights of its own between the encoder and the logits": model.projection,
        f"{projection} promises EOS no least probability": not projected.isfinite().all(),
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


def plot(data: Mapping[str, Any]) -> Figure:
    steps = range(1, len(data["ended"]) + 1)
    lines = [plots.Line(f"measured on {data['samples']:,} samples", steps, data["ended"])]
    if data["verdict"] == "tight":
        least = [1 - (1 - data["eos_lower_bound"]) ** step for step in steps]
        lines.append(plots.Line("guaranteed", steps, least))
    return plots.curves(
        plots.Panel("length", "share that has ended", lines, {"ylim": (-0.03, 1.03)})
    )
