"""A trial's result in sentences: each verdict, the method for a paper, and the caveats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lmloom_analysis.noise import CONFIDENCE
from lmloom_analysis.settings import scientific, shown
from lmloom_analysis.trials.design import FEWEST_STEPS
from lmloom_analysis.trials.matching import MATCHES, within
from lmloom_analysis.trials.tuning import RATE
from lmloom_analysis.trials.verdicts import DEAD_ZONE, SAME

Data = Mapping[str, Any]

_MANY_PASSES, _FEW_TOKENS = 2, 500
_SIZES_OF_DATA = ("examples", "tokens", "bytes")
_RATES_BY_ROLE = ("embedding_scale", "output_scale")


def _count(number: float) -> str:
    """Spell a count to two digits, as in "1.4 M"."""
    number = float(f"{number:.2g}")
    for size, unit in ((1e9, "B"), (1e6, "M")):
        if number >= size:
            return f"{number / size:g} {unit}"
    return f"{number:,.0f}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def corpus(data: Data) -> str:
    """Name the training data. A file that is only called "train" is known by its folder."""
    if "train" not in data:
        return "a mixture of " + ", ".join(source["name"] for source in data["sources"])
    train = data["train"]
    if isinstance(train, Mapping):
        return "this text"
    first, *others = map(Path, train if isinstance(train, list) else [str(train)])
    name = first.name
    if name.startswith(("train", "*")):
        name = f"{first.parent.name}/{name}"
    return f"{name} and {counted(len(others), 'other')}" if others else name


def amount(point: Data, match: str) -> str:
    """What an arm's run spent, of that which the trial matches."""
    if match == "flops":
        return f"{scientific(point['flops'])} FLOPs"
    return f"{_count(point['tokens'])} tokens" if match == "tokens" else f"{point['seconds']:.3g} s"


def place(point: Data, match: str) -> str:
    """Name a size by the baseline's point, and never by its time, as its runs may diverge."""
    return f"at {amount(point, 'flops' if match == 'flops' else 'tokens')}"


def sentence(candidate: Data, result: Data) -> str:
    name = candidate["name"]
    if candidate["failed"]:
        return f"{name} failed: {candidate['obstacle']}"
    if candidate["obstacle"]:
        return f"{name} cannot be judged: {candidate['obstacle']}."
    ours, theirs = (candidate["sizes"][-1][arm] for arm in ("baseline", "candidate"))
    match = MATCHES[result["match"]]
    outputs = result["spec"]["head"].get("type")
    unit = outputs if outputs in ("tokens", "labels", "tags") else "targets"
    others = [key for key in result["plan"]["tuned"] if key != RATE]
    rates = ["learning rates"] if RATE in ours["tuned"] and RATE in theirs["tuned"] else []
    tuned = f"{listed(rates + others)} tuned" if rates or others else "no learning rate tuned"
    equal = "" if match.name == "flops" else f"equal {match.noun} and "
    where = f"at {scale(ours, unit)} of {result['corpus']}, with {equal}{tuned}"
    first = f"{name} {claim(candidate, result)} {where}."
    return " ".join([first, *asides(candidate, result), *_how_to_settle(candidate)])


def claim(candidate: Data, result: Data) -> str:
    resource = MATCHES[result["match"]].resource
    return need(candidate["multiplier"], resource, candidate["verdict"]) or _gap(candidate, result)


def scale(point: Data, unit: str) -> str:
    active = "" if point["active_parameters"] == point["parameters"] else "active "
    parameters, tokens = _count(point["active_parameters"]), _count(point["tokens"])
    return f"{parameters} {active}parameters and {tokens} {unit}"


def _parameter_ratio(ours: Data, theirs: Data) -> tuple[float, str]:
    """The candidate's parameters over the baseline's. A shared table must not hide a difference."""
    shared = min(point["parameters"] - point["active_parameters"] for point in (ours, theirs))
    ratio = (theirs["parameters"] - shared) / (ours["parameters"] - shared)
    return ratio, "parameters, beside those that both leave idle" if shared else "parameters"


def asides(candidate: Data, result: Data) -> Iterator[str]:
    """What else sets a candidate apart from the baseline, and so qualifies its claim."""
    first, last = candidate["sizes"][0], candidate["sizes"][-1]
    ours, theirs, match = last["baseline"], last["candidate"], result["match"]
    if theirs["runs"] == ours["runs"]:
        yield "It changes nothing, as the baseline has it already."
    yield from _of_bounds(candidate)
    if result["without"]:
        yield result["without"]
    if candidate["stopped"]:
        yield "It was too far behind to be run at the largest size."
    ratio, parameters = _parameter_ratio(ours, theirs)
    if not within(ratio, SAME):
        yield f"It has {_times(ratio)}× the {parameters}."
    if match != "flops" and ours["flops"] and theirs["flops"]:
        flops = theirs["flops"] / ours["flops"]
        if not within(flops, SAME):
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


def bounds_of(candidate: Data) -> Mapping[str, bool]:
    """Whether the figure of the "baseline", and of the "candidate", is only an upper bound."""
    bounds: Mapping[str, bool] = candidate.get("upper_bound", {})
    return bounds


def _of_bounds(candidate: Data) -> Iterator[str]:
    bounds = bounds_of(candidate)
    if bounds.get("baseline") and bounds.get("candidate"):
        yield "Both figures are upper bounds, so this compares the bounds and not the true losses."
    elif bounds.get("candidate"):
        yield "Its figure is an upper bound, which can show it to be better and never worse."
    elif bounds.get("baseline"):
        yield "The baseline's figure is an upper bound, so no candidate can be shown to beat it."


def _how_to_settle(candidate: Data) -> Iterator[str]:
    last = candidate["sizes"][-1]
    if settle := candidate["settle"]:
        yield f"A budget of {settle['budget']} would probably settle it ({settle['seeds']} seeds)."
    elif candidate["verdict"] == "unclear" and not any(bounds_of(candidate).values()):
        difference = last["difference"]
        is_text = last["floor"]["text"] > (difference["high"] - difference["mean"]) / 2
        advice = "Give it more validation data." if is_text else "Try a larger size."
        yield f"More seeds would not settle it. {advice}"


def _free_training(models: Data) -> Iterator[str]:
    for arm, subject in (("candidate", "It"), ("baseline", "The baseline")):
        for key, name in models[arm].items():
            yield f"{subject} alone has {name} as {key}, and that model's training was free."


def of_time(candidate: Data) -> Iterator[str]:
    """Tell of a difference in time, if it is large and lies beyond the noise of the timings."""
    mean, low, high = (candidate["time_ratio"][key] for key in ("mean", "low", "high"))
    if mean and not within(mean, SAME) and not low <= 1 <= high:
        needs = need(candidate["time_multiplier"], "time")
        more = f", and it {needs}" if needs else ""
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
        mean, low, high = (ratio and 1 / ratio for ratio in (mean, high, low))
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
    measured = [row for row in result["candidates"] if row["sizes"]]
    judged = [row for row in measured if not row["obstacle"]]
    arms = (
        f"a baseline ({spec['encoder']['type']}, {spec['optimizer']['type']}) and "
        f"{counted(len(measured), 'candidate')}"
    )
    if not measured:
        return "No candidate finished its runs, so nothing was compared."
    points = {size["flops"]: size["baseline"] for row in measured for size in row["sizes"]}
    baseline = [points[flops] for flops in sorted(points)]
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
        *_of_blocks(result["validation"]),
        *_how_judged(judged, baseline, MATCHES[result["match"]].resource),
        *_of_stopped(measured),
        "The design follows Wen et al. (2025), and the runs were made with lmloom.",
    ]
    return " ".join(sentences)


def validation_size(validation: Data) -> str:
    sizes = (f"{validation[key]:,} {key}" for key in _SIZES_OF_DATA if key in validation)
    return ", ".join(sizes)


def _of_blocks(validation: Data) -> Iterator[str]:
    if blocks := validation.get("blocks"):
        yield (
            f"They also cover the sampling of the validation data ({validation_size(validation)}), "
            f"by the spread of the differences over {blocks} blocks of it."
        )


def _of_stopped(measured: Sequence[Data]) -> Iterator[str]:
    if stopped := [row["name"] for row in measured if row["stopped"]]:
        yield (
            f"We did not run {listed(stopped)} at the largest size that was planned. A candidate "
            "that was so far behind is judged at the size below."
        )


def _how_matched(judged: Sequence[Data], name: str) -> Iterator[str]:
    match = MATCHES[name]
    yield f"Each candidate's steps were set to match the baseline's {match.noun}."
    if not judged:
        return
    if match.is_timed:
        bounds = [row["time_ratio"][end] for row in judged for end in ("low", "high")]
        yield (
            "The arms took turns on the machine, and at the largest size the candidates that were "
            f"judged took from {min(bounds):.2f} to {max(bounds):.2f} times as long as the "
            "baseline, noise included."
        )
        return
    sizes = (size for row in judged for size in row["sizes"])
    ratios = (size["candidate"][match.field] / size["baseline"][match.field] for size in sizes)
    gap = math.ceil(1000 * max(abs(ratio - 1) for ratio in ratios)) / 1000
    closeness = f"to within {gap:.1%}" if gap else "exactly"
    yield f"By the count of their runs, those that were judged matched {closeness}."


def _how_tuned(measured: Sequence[Data], what: str) -> Iterator[str]:
    points = (row["sizes"][-1][arm] for row in measured for arm in ("baseline", "candidate"))
    searched = [[*point["tuned"]] for point in points]
    keys = dict.fromkeys(key for own in searched for key in own)
    if keys:
        tuned = listed(["the learning rate" if key == RATE else key for key in keys])
        some = ", where it had one," if any(len(own) < len(keys) for own in searched) else ""
        yield (
            f"For {what} we tuned {tuned}{some} on the first half of the validation data, by "
            "bracketing the best value on a logarithmic grid and taking the vertex of a parabola."
        )
        if any(row["sizes"][-1]["baseline"]["carried"] for row in measured):
            yield (
                "From the third size on we extrapolated the best values of the two sizes below "
                "instead, and widened the intervals by what that may cost."
            )


def _how_judged(judged: Sequence[Data], baseline: Sequence[Data], resource: str) -> Iterator[str]:
    if not judged:
        return
    if any(any(row["multiplier"].values()) for row in judged):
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


def caveats(result: Data) -> Iterator[str]:
    """What a reviewer would object to."""
    plan = result["plan"]
    for candidate in result["candidates"]:
        if candidate["sizes"]:
            yield from _of_candidate(candidate, result)
    yield from dict.fromkeys(_of_baseline(result))
    if len(plan["sizes"]) == 1:
        yield "There is one size, so there is no multiplier."
    yield from _of_match(result)
    tuned = "the learning rate" if plan["tuned"] == [RATE] else listed(plan["tuned"])
    yield f"No setting was tuned but {tuned}. The others may suit the baseline better."
    if not result["validation"].get("blocks"):
        yield "The intervals cover the luck of the seeds, and not that of the validation data."
    if result["looks"] > 1:
        yield (
            f"This is the trial's result number {result['looks']}. The intervals of its newer "
            "comparisons are wider, to allow for the earlier ones."
        )


def _of_match(result: Data) -> Iterator[str]:
    match, candidates = MATCHES[result["match"]], result["candidates"]
    if any(row["slope"] == 0 for row in candidates):
        yield (
            f"The baseline gained nothing from more {match.resource}. So any difference beyond the "
            "noise counts, however small."
        )
    if match.name == "tokens":
        yield "The arms got equal tokens, so whatever spends more on a token has it for nothing."
    if match.is_timed:
        yield "The arms got equal time, so the verdicts hold for this machine and this code."
    if tops := [row["sizes"][-1] for row in candidates if row["sizes"]]:
        spent = amount(max(tops, key=lambda top: top["flops"])["baseline"], match.name)
        yield f"The largest runs had {spent}. A gain often shrinks in larger ones."


def _of_baseline(result: Data) -> Iterator[str]:
    for candidate in result["candidates"]:
        if points := [size["baseline"] for size in candidate["sizes"]]:
            yield from _of_arm("the baseline", points)
            share = points[-1]["declared_share"]
            if result["match"] == "flops" and share:
                yield f"The baseline's parts declared {100 * share:.3g}% of its FLOPs themselves."
            if points[-1]["passes"] > _MANY_PASSES:
                yield (
                    f"The largest runs read their data {points[-1]['passes']:.2g} times, so what "
                    "overfits less may win."
                )
            batch = points[-1]["tokens"] // points[-1]["steps"]
            if batch < _FEW_TOKENS and "task" not in result["spec"]:
                yield f"A step had only {batch} tokens. Such noisy steps suit some ideas badly."


def _of_candidate(candidate: Data, result: Data) -> Iterator[str]:
    plan, match = result["plan"], MATCHES[result["match"]]
    name, sizes = candidate["name"], candidate["sizes"]
    ours, theirs = sizes[-1]["baseline"], sizes[-1]["candidate"]
    yield from _of_arm(name, [size["candidate"] for size in sizes])
    if theirs["runs"] == ours["runs"]:
        yield f"The candidate {name} changes nothing in the baseline, and shares its runs."
    if len(sizes) + candidate["stopped"] < len(plan["sizes"]):
        yield f"The smallest sizes would give {name} too few steps, and it was not run at those."
    ratio, parameters = _parameter_ratio(ours, theirs)
    if not within(ratio, SAME):
        yield (
            f"The arms are matched in {match.noun}, but {name} has {ratio:.2g} times the "
            f"baseline's {parameters}."
        )
    if match.name == "tokens" and not candidate["same_tokenizer"]:
        yield f"The tokenizer of {name} is another, so equal tokens are not equal text."
    by_role = [any(a["optimizer"].get(k, 1) != 1 for k in _RATES_BY_ROLE) for a in (ours, theirs)]
    if by_role[0] != by_role[1]:
        yield (
            f"Of the baseline and {name}, only {name if by_role[1] else 'the baseline'} sets "
            f"{' or '.join(_RATES_BY_ROLE)}. Such separate rates alone may decide a trial."
        )


def _of_arm(name: str, points: list[Data]) -> Iterator[str]:
    top, tuned = points[-1], points[-1]["tuned"]
    if not within(top["steps"] / top["planned_steps"], SAME):
        few = f", which is under the usual {FEWEST_STEPS}" if top["steps"] < FEWEST_STEPS else ""
        yield (
            f"The runs of {name} did not cost what their first steps foretold. They were planned "
            f"again, with {top['steps']:,} steps in place of {top['planned_steps']:,}{few}."
        )
    if top["flops"] is None:
        yield (
            f"The FLOPs of {name} could not be counted. A budget in FLOPs pays 6 for each weight "
            "and token in their place."
        )
    if RATE not in tuned:
        yield f"The optimizer of {name} has no `lr`. If it has a rate, name that with --tune."
    elif tuned[RATE]["value"] < tuned[RATE]["best"]:
        yield f"A seed of {name} diverged at the best rate, so all ran at {tuned[RATE]['value']:g}."
    for key, search in tuned.items():
        if key != RATE and not search["bracketed"]:
            yield f"For {name}, no best {key} was found. It ran with {shown(search['value'])}."
