"""What a reviewer would object to in a trial's result."""

from collections.abc import Iterator

from lmloom_analysis.settings import scientific, shown
from lmloom_analysis.trials.tuning import RATE
from lmloom_analysis.trials.verdicts import DEAD_ZONE, SAME, USUAL_SLOPE
from lmloom_analysis.trials.wording import Data, listed

_MANY_PASSES, _FEW_TOKENS = 2, 500
_RATES_BY_ROLE = ("embedding_scale", "output_scale")


def notes(result: Data) -> Iterator[str]:
    plan = result["plan"]
    for candidate in result["candidates"]:
        if candidate["sizes"]:
            yield from _of_candidate(candidate, result["plan"])
    yield from dict.fromkeys(_of_baseline(result))
    if len(plan["sizes"]) == 1:
        yield (
            "There is one size, so there is no multiplier. The verdicts suppose that twice the "
            f"compute takes {1 - 2**-USUAL_SLOPE:.1%} off the figure."
        )
    yield (
        f"The largest runs had {scientific(plan['sizes'][-1]['flops'])} FLOPs. A gain often "
        "shrinks in larger ones."
    )
    tuned = "the learning rate" if plan["tuned"] == [RATE] else listed(plan["tuned"])
    yield f"No setting was tuned but {tuned}. The others may suit the baseline better."
    yield "The intervals cover the luck of the seeds, and not that of the validation data."
    if result["looks"] > 1:
        yield (
            f"This is the trial's result number {result['looks']}. The intervals of its newer "
            "comparisons are wider, to allow for the earlier ones."
        )


def _of_baseline(result: Data) -> Iterator[str]:
    for candidate in result["candidates"]:
        if points := [size["baseline"] for size in candidate["sizes"]]:
            yield from _of_arm("the baseline", points)
            if points[-1]["passes"] > _MANY_PASSES:
                yield (
                    f"The largest runs read their data {points[-1]['passes']:.2g} times, so what "
                    "overfits less may win."
                )
            batch = points[-1]["tokens"] // points[-1]["steps"]
            if batch < _FEW_TOKENS and "task" not in result["spec"]:
                yield f"A step had only {batch} tokens. Such noisy steps suit some ideas badly."


def _of_candidate(candidate: Data, plan: Data) -> Iterator[str]:
    name, sizes = candidate["name"], candidate["sizes"]
    ours, theirs = sizes[-1]["baseline"], sizes[-1]["candidate"]
    yield from _of_arm(name, [size["candidate"] for size in sizes])
    if theirs["runs"] == ours["runs"]:
        yield f"The candidate {name} changes nothing in the baseline, and shares its runs."
    if len(sizes) < len(plan["sizes"]):
        yield f"The smallest sizes would give {name} too few steps, and it was not run at those."
    if not 1 / SAME < (ratio := theirs["parameters"] / ours["parameters"]) < SAME:
        yield f"The FLOPs are matched, but {name} has {ratio:.2g} times the baseline's parameters."
    if not 1 / DEAD_ZONE < (ratio := theirs["flops"] / ours["flops"]) < DEAD_ZONE:
        yield (
            f"The runs of {name} came to {ratio:.2f} times the baseline's FLOPs. The verdict and "
            "the multiplier allow for that, and the difference does not."
        )
    by_role = [any(a["optimizer"].get(k, 1) != 1 for k in _RATES_BY_ROLE) for a in (ours, theirs)]
    if by_role[0] != by_role[1]:
        yield (
            f"Of the baseline and {name}, only {name if by_role[1] else 'the baseline'} sets "
            f"{' or '.join(_RATES_BY_ROLE)}. Such separate rates alone may decide a trial."
        )


def _of_arm(name: str, points: list[Data]) -> Iterator[str]:
    tuned = points[-1]["tuned"]
    if RATE not in tuned:
        yield f"The optimizer of {name} has no `lr`. If it has a rate, name that with --tune."
    elif tuned[RATE]["value"] < tuned[RATE]["best"]:
        yield f"A seed of {name} diverged at the best rate, so all ran at {tuned[RATE]['value']:g}."
    for key, search in tuned.items():
        if key != RATE and not search["bracketed"]:
            yield f"For {name}, no best {key} was found. It ran with {shown(search['value'])}."
