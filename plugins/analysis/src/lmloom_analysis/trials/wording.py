"""A trial's data in sentences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lmloom_analysis.noise import CONFIDENCE
from lmloom_analysis.settings import scientific
from lmloom_analysis.trials.matching import MATCHES, within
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


def amount(point: Data, match: str) -> str:
    """What an arm's run spent, of that which the trial matches."""
    if match == "flops":
        return f"{scientific(point['flops'])} FLOPs"
    return f"{_count(point['tokens'])} tokens" if match == "tokens" else f"{point['seconds']:.3g} s"


def place(point: Data, match: str) -> str:
    """A size, by the baseline's point. A time would name no size if its runs diverged."""
    return f"at {amount(point, 'flops' if match == 'flops' else 'tokens')}"


def sentence(candidate: Data, result: Data) -> str:
    name, verdict = candidate["name"], candidate["verdict"]
    if candidate["failed"]:
        return f"{name} failed: {candidate['obstacle']}"
    if candidate["obstacle"]:
        return f"{name} cannot be judged: {candidate['obstacle']}."
    ours, theirs = (candidate["sizes"][-1][arm] for arm in ("baseline", "candidate"))
    match = MATCHES[result["match"]]
    claim = need(candidate["multiplier"], match.resource, verdict) or _gap(candidate, result)
    outputs = result["spec"]["head"].get("outputs")
    unit = outputs if outputs in ("tokens", "labels", "tags") else "targets"
    scale = f"{_count(ours['parameters'])} parameters and {_count(ours['tokens'])} {unit}"
    others = [key for key in result["plan"]["tuned"] if key != RATE]
    rates = ["learning rates"] * all(RATE in arm["tuned"] for arm in (ours, theirs))
    tuned = f"{listed(rates + others)} tuned" if rates or others else "no learning rate tuned"
    equal = "" if match.name == "flops" else f"equal {match.noun} and "
    claims = [f"{name} {claim} at {scale} of {result['corpus']}, with {equal}{tuned}."]
    return " ".join([*claims, *_asides(candidate, result)])


def _asides(candidate: Data, result: Data) -> Iterator[str]:
    first, *_, last = candidate["sizes"][:1] + candidate["sizes"]
    ours, theirs, match = last["baseline"], last["candidate"], result["match"]
    if not within(parameters := theirs["parameters"] / ours["parameters"], SAME):
        yield f"It has {_times(parameters)}× the parameters."
    counted_both = match != "flops" and ours["flops"] and theirs["flops"]
    if counted_both and not within(flops := theirs["flops"] / ours["flops"], SAME):
        yield f"It spends {_times(flops)}× the FLOPs."
    yield from _free_training(candidate["free_models"])
    if match == "flops" and not candidate["same_callbacks"]:
        yield "What callbacks compute is not counted, and it has its own."
    if match == "flops" and theirs["declared_share"]:
        share = f"{100 * theirs['declared_share']:.3g}%"
        yield f"Its parts declared {share} of its FLOPs themselves, which nothing has checked."
    if match != "time":
        yield from of_time(candidate)
    if candidate["trend"]:
        yield (
            f"Its difference in {figure_name(result)} goes from {first['difference']['mean']:+.3f} "
            f"{place(first['baseline'], match)} to {last['difference']['mean']:+.3f}."
        )
    if settle := candidate["settle"]:
        yield f"A budget of {settle['budget']} would probably settle it ({settle['seeds']} seeds)."
    elif candidate["verdict"] == "unclear":
        yield "Runs of this size are too noisy for any budget to settle it. Try a larger model."


def _free_training(models: Data) -> Iterator[str]:
    for arm, subject in (("candidate", "It"), ("baseline", "The baseline")):
        for key, name in models[arm].items():
            yield f"{subject} alone has {name} as {key}, and that model's training was free."


def of_time(candidate: Data) -> Iterator[str]:
    """Only a difference that is large, and that lies beyond the noise of the timings."""
    mean, low, high = (candidate["time_ratio"][key] for key in ("mean", "low", "high"))
    if mean and not within(mean, SAME) and not low <= 1 <= high:
        claim = need(candidate["time_multiplier"], "time")
        more = f", and it {claim}" if claim else ""
        yield f"Its runs take {mean:.2f}× as long ({low:.2f} to {high:.2f}){more}."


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
    """A paragraph for a paper, which has only the steps that this trial took."""
    spec, plan = result["spec"], result["plan"]
    measured = [each for each in result["candidates"] if each["sizes"]]
    judged = [each for each in measured if not each["obstacle"]]
    arms = (
        f"a baseline ({spec['encoder']['type']}, {spec['optimizer']['type']}) and "
        f"{counted(len(measured), 'candidate')}"
    )
    if not measured:
        return "No candidate finished its runs, so nothing was compared."
    baseline = [size["baseline"] for size in max((c["sizes"] for c in measured), key=len)]
    sizes = listed([amount(point, result["match"]) for point in baseline])
    sentences = [
        f"We trained {arms} on {result['corpus']}, in runs of {sizes}.",
        "A candidate took the baseline's shape and batch, unless it set its own.",
        *_how_matched(judged, result["match"]),
        *_how_tuned(measured, "each arm and size" if len(baseline) > 1 else "each arm"),
        f"We measured the {figure_name(result)} of the final weights on the second half of the "
        f"validation data, with {plan['seeds']} fresh seeds that all arms shared.",
        f"Differences are paired by seed, and their Student intervals hold jointly at "
        f"{CONFIDENCE:.0%} over the candidates and over any extensions of the trial.",
        *_how_judged(judged, baseline, MATCHES[result["match"]].resource),
        "The design follows Wen et al. (2025), and the runs were made with lmloom.",
    ]
    return " ".join(sentences)


def _how_matched(judged: Sequence[Data], name: str) -> Iterator[str]:
    match = MATCHES[name]
    yield f"Each candidate's steps were set to match the baseline's {match.noun}."
    if not judged:
        return
    if match.is_timed:
        bounds = [each["time_ratio"][end] for each in judged for end in ("low", "high")]
        yield (
            "The arms took turns on the machine, and at the largest size the candidates that were "
            f"judged took from {min(bounds):.2f} to {max(bounds):.2f} times as long as the "
            "baseline, noise included."
        )
        return
    sizes = (size for each in judged for size in each["sizes"])
    ratios = (size["candidate"][match.field] / size["baseline"][match.field] for size in sizes)
    gap = math.ceil(1000 * max(abs(ratio - 1) for ratio in ratios)) / 1000
    closeness = f"to within {gap:.1%}" if gap else "exactly"
    yield f"By the count of their runs, those that were judged matched {closeness}."


def _how_tuned(measured: Sequence[Data], what: str) -> Iterator[str]:
    points = (each["sizes"][-1][arm] for each in measured for arm in ("baseline", "candidate"))
    searched = [[*point["tuned"]] for point in points]
    keys = dict.fromkeys(key for own in searched for key in own)
    if keys:
        tuned = listed(["the learning rate" if key == RATE else key for key in keys])
        some = ", where it had one," if any(len(own) < len(keys) for own in searched) else ""
        yield (
            f"For {what} we tuned {tuned}{some} on the first half of the validation data, by "
            "bracketing the best value on a logarithmic grid and taking the vertex of a parabola."
        )


def _how_judged(judged: Sequence[Data], baseline: Sequence[Data], resource: str) -> Iterator[str]:
    if not judged:
        return
    if any(any(each["multiplier"].values()) for each in judged):
        yield (
            f"The multiplier is how much more {resource} the baseline needs to match the "
            f"candidate. It comes from interpolating the better arm's figures in log {resource} "
            "across the sizes, and its interval from inverting the paired test."
        )
    where = "At the largest size, a" if len(baseline) > 1 else "A"
    if not judged[0]["slope"]:
        yield (
            f"More {resource} did not improve the baseline. {where} candidate is therefore called "
            "better or worse if its interval leaves out zero."
        )
        return
    if shorter := baseline[-1]["shorter_steps"]:
        yield (
            f"We measured what {resource} is worth by also training the baseline for {shorter:,} "
            f"steps in place of {baseline[-1]['steps']:,}."
        )
    yield (
        f"{where} candidate is called the same if its interval lies within what {SAME}× the "
        f"{resource} is worth to the baseline either way, and otherwise better or worse if it lies "
        f"beyond what {DEAD_ZONE - 1:.0%} is worth."
    )
