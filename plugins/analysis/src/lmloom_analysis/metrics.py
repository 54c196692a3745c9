"""Which figure to rank runs by, and which runs it can rank at all."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import lmloom
from lmloom_analysis.runs import Run
from lmloom_analysis.settings import grouped

_OF_THE_TEXT = ("bits_per_byte", "word_perplexity")  # These do not depend on how it is cut up.
_OF_ANSWERS = ("bleu", "chrf")
_LOWER_IS_BETTER = {
    "loss", "perplexity", "bits", "shannon", "kl", "error", "zero", "unknown",
    "nll", "wer", "cer", "ter", "mse", "rmse", "mae",
}  # fmt: skip

_WHY_NOT = {
    "text": "they were measured on different held-out text",
    "kind": "they are different kinds of model, as masked and causal ones are",
    "cuts": "their contexts cut the held-out answers differently",
    "tokenizer": "their tokenizers differ. Bits per byte can bridge that, but only for causal "
    "models whose tokenizers lose no text",
    "definition": "their objectives or projections define the figure differently",
}


def declared_direction(runs: Iterable[Run], metric: str) -> str | None:
    """Return "lower" or "higher", if the parts of these runs agree on one."""
    declared = {run.directions[metric] for run in runs if metric in run.directions}
    return declared.pop() if len(declared) == 1 else None


def direction(runs: Iterable[Run], metric: str) -> str:
    """Return whether "lower" or "higher" is better. If no part declares it, the name decides."""
    guess = "higher" if _LOWER_IS_BETTER.isdisjoint(metric.split("_")) else "lower"
    return declared_direction(runs, metric) or guess


def value(figures: Mapping[str, Any], metric: str) -> float:
    """Read a stored figure, which is None where it was infinite."""
    return math.inf if figures[metric] is None else float(figures[metric])


def comparable_groups(runs: Sequence[Run], asked: str | None) -> Iterator[tuple[str, list[Run]]]:
    """Each set of runs that one figure can rank, with that figure."""
    known = sorted({k for r in runs for k, v in r.figures.items() if isinstance(v, float | None)})
    if asked and asked not in known:
        raise lmloom.LmloomError(f'no run has a figure "{asked}". Choose from: {", ".join(known)}.')
    for family in grouped(runs, lambda run: (run.record["data"]["validation"], _kind(run))):
        yield from _split(family, asked)


def _split(runs: list[Run], asked: str | None) -> Iterator[tuple[str, list[Run]]]:
    metric = asked if asked and any(asked in run.figures for run in runs) else _choose(runs)
    parts = grouped(runs, lambda run: (metric in run.figures, str(_basis(run, metric))))
    if len(parts) == 1:
        yield metric, runs
    else:
        yield from (group for part in parts for group in _split(part, asked))


def why_not_ranked(groups: Sequence[tuple[str, list[Run]]]) -> list[str]:
    """What keeps the groups apart. A lesser reason counts only where no greater one does."""
    bases = [_basis(runs[0], metric) for metric, runs in groups]
    reasons, keys, kinds = [], [], 1
    for key, reason in _WHY_NOT.items():
        keys.append(key)
        finer = len({tuple(basis[name] for name in keys) for basis in bases})
        if finer > kinds:
            reasons.append(reason)
        kinds = finer
    return reasons or ["they have no figure in common"]


def is_bound(run: Run) -> bool:
    """Whether its objective gives only an upper bound on the loss of the text."""
    return bool(run.figures.get("upper_bound"))


def _kind(run: Run) -> str:
    if (outputs := run.record["outputs"]) != "tokens":
        return str(outputs)
    if run.record["masked"] and not is_bound(run):
        return "masked"
    return "causal" if "bits_per_byte" in run.figures else str(run.settings["objective.type"])


def _choose(runs: Sequence[Run]) -> str:
    def shared(metric: str) -> bool:
        return all(metric in run.figures for run in runs)

    for metric in (run.record["metric"] for run in runs):
        if metric != "loss" and shared(metric):
            return str(metric)
    lossless = {run.record["tokenizer"] for run in runs if run.record["lossless"]}
    if len(lossless) > 1 and shared("bits_per_byte"):
        return "bits_per_byte"
    infinite = any(run.figures.get("loss") is None for run in runs)
    return "sparsemax_score" if infinite and shared("sparsemax_score") else "loss"


def is_portable(run: Run, metric: str) -> bool:
    """Whether the figure would mean the same with another tokenizer."""
    return metric in _OF_THE_TEXT and bool(run.record["lossless"])


def _basis(run: Run, metric: str) -> dict[str, Hashable]:
    """What two runs must share for `metric` to rank them."""
    kind, spec = _kind(run), run.record["spec"]
    of_tokens = kind in ("causal", "masked") and metric not in _OF_ANSWERS
    own_loss = metric == "loss" and kind not in ("causal", "labels", "tags", "reward")
    return {
        "text": run.record["data"]["validation"],
        "kind": kind,
        "cuts": of_tokens and run.figures.get("bytes"),
        "tokenizer": of_tokens and not is_portable(run, metric) and run.record["tokenizer"],
        "definition": (
            (own_loss or kind == "masked") and str(spec["objective"]),
            str([spec["objective"].get(key) for key in ("reward", "label")]),
            run.record["models"].get("objective.reward"),
            metric == "projection_loss" and str(spec["projection"]),
        ),
    }
