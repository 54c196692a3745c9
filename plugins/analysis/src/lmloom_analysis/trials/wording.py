"""A trial's data in sentences."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lmloom_analysis.noise import CONFIDENCE
from lmloom_analysis.settings import scientific
from lmloom_analysis.trials.tuning import RATE
from lmloom_analysis.trials.verdicts import DEAD_ZONE, SAME

Data = Mapping[str, Any]


def _count(number: float) -> str:
    """To two digits, as in "1.4 M"."""
    number = float(f"{number:.2g}")
    return next(
        (f"{number / size:g} {unit}" for size, unit in ((1e9, "B"), (1e6, "M")) if number >= size),
        f"{number:,.0f}",
    )


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def corpus(data: Data) -> str:
    """A file that is only called "train" is known by its folder."""
    if "train" not in data:
        return "a mixture of " + ", ".join(source["name"] for source in data["sources"])
    if isinstance(train := data["train"], Mapping):
        return "this text"
    first, *others = map(Path, train if isinstance(train, list) else [str(train)])
    name = f"{first.parent.name}/" * first.name.startswith(("train", "*")) + first.name
    return name + f" and {counted(len(others), 'other')}" * bool(others)


def sentence(candidate: Data, result: Data) -> str:
    name, verdict = candidate["name"], candidate["verdict"]
    if candidate["failed"]:
        return f"{name} failed: {candidate['obstacle']}"
    if candidate["obstacle"]:
        return f"{name} cannot be judged, on any budget: {candidate['obstacle']}."
    ours, theirs = (candidate["sizes"][-1][arm] for arm in ("baseline", "candidate"))
    claim = need(candidate["multiplier"], "compute", verdict) or _gap(candidate, result)
    outputs = result["spec"]["head"].get("outputs")
    unit = outputs if outputs in ("tokens", "labels", "tags") else "targets"
    scale = f"{_count(ours['parameters'])} parameters and {_count(ours['tokens'])} {unit}"
    others = [key for key in result["plan"]["tuned"] if key != RATE]
    rates = ["learning rates"] * all(RATE in arm["tuned"] for arm in (ours, theirs))
    tuned = f"{listed(rates + others)} tuned" if rates or others else "no learning rate tuned"
    claims = [f"{name} {claim} at {scale} of {result['corpus']}, with {tuned}."]
    return " ".join([*claims, *_asides(candidate, result)])


def _asides(candidate: Data, result: Data) -> Iterator[str]:
    first, *_, last = candidate["sizes"][:1] + candidate["sizes"]
    parameters, seconds = (
        last["candidate"][key] / last["baseline"][key] for key in ("parameters", "seconds")
    )
    if not 1 / SAME < parameters < SAME:
        yield f"It has {_times(parameters)}× the parameters."
    if not 1 / SAME < seconds < SAME:
        claim = need(candidate["time_multiplier"], "time")
        yield f"Its runs take {_times(seconds)}× as long{f', and it {claim}' * bool(claim)}."
    if candidate["trend"]:
        yield (
            f"Its difference in {figure_name(result)} goes from {first['difference']['mean']:+.3f} "
            f"at {scientific(first['flops'])} FLOPs to {last['difference']['mean']:+.3f}."
        )
    if settle := candidate["settle"]:
        yield f"A budget of {settle['budget']} would probably settle it ({settle['seeds']} seeds)."
    elif candidate["verdict"] == "unclear":
        yield "Runs of this size are too noisy for any budget to settle it. Try a larger model."


def need(multiplier: Data, what: str = "compute", verdict: str = "") -> str:
    mean, low, high = (multiplier[key] for key in ("mean", "low", "high"))
    if not (low or high):
        return ""
    if verdict == "same":
        return f"needs the same {what}, to within {SAME}×,"
    if (low or 0) <= 1 <= (high or float("inf")):
        ends = [f"{_times(1 / low)}× more" if low else "far more"]
        ends += [f"{_times(high)}× less" if high else "far less"]
        return f"needs anything from {ends[0]} {what} to {ends[1]}"
    word = "less" if (low or 0) > 1 else "more"
    if word == "more":
        mean, low, high = (each and 1 / each for each in (mean, high, low))
    if not mean:
        return f"needs at least {_times(low)}× {word} {what}"
    digits = 2 if low < 1.05 or (high or 2 * low) - low < 0.2 else 1
    span = f"{low:.{digits}f} to {high:.{digits}f}" if high else f"at least {low:.{digits}f}"
    return f"needs {mean:.{digits}f}× {word} {what} ({span})"


def _gap(candidate: Data, result: Data) -> str:
    return f"changes the {figure_name(result)} by {signed(candidate['sizes'][-1]['difference'])}"


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.25 else 1 if ratio < 9.95 else 0}f}"


def signed(interval: Data) -> str:
    if interval["mean"] is None:
        return "-"
    return "{mean:+.4f} ({low:+.4f} to {high:+.4f})".format_map(interval)


def figure_name(result: Data) -> str:
    return str(result["metric"]).replace("_", " ")


def method(result: Data) -> str:
    plan, optimizer = result["plan"], result["spec"]["optimizer"]["type"]
    sizes = listed([scientific(size["flops"]) for size in plan["sizes"]])
    tuned = listed(["the learning rate" if key == RATE else key for key in plan["tuned"]])
    return (
        f"We trained a baseline ({result['spec']['encoder']['type']}, {optimizer}) and "
        f"{counted(plan['arms'] - 1, 'candidate')} on {result['corpus']} for {sizes} FLOPs. "
        "The candidates took the baseline's shape and batch, and their steps were set so that the "
        "counted FLOPs matched. For each arm and size we tuned "
        f"{tuned} on one half of the validation data, by bracketing the best value on a "
        "logarithmic grid and taking the vertex of a parabola. We then measured the "
        f"{figure_name(result)} of the final weights on the other half, with {plan['seeds']} fresh "
        "seeds that all arms shared. Differences are paired by seed, and their Student intervals "
        f"hold jointly at {CONFIDENCE:.0%} over the candidates and over any extensions of the "
        "trial. The compute multiplier is how much more compute the baseline needs to match the "
        "candidate. It comes from interpolating the better arm's figures in log compute, and its "
        "interval from inverting the paired test. At the largest size, a candidate is called the "
        f"same if its interval lies within {SAME}× of compute either way, and otherwise better or "
        f"worse if it lies beyond {DEAD_ZONE - 1:.0%} of compute. The design follows Wen et al. "
        "(2025), and the runs were made with lmloom."
    )
