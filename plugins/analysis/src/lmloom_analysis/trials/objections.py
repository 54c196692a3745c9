"""What a reviewer would object to in a trial's result."""

from collections.abc import Iterator

from lmloom_analysis.settings import shown
from lmloom_analysis.trials.field import FEWEST_STEPS
from lmloom_analysis.trials.matching import MATCHES, within
from lmloom_analysis.trials.tuning import RATE
from lmloom_analysis.trials.verdicts import SAME
from lmloom_analysis.trials.wording import Data, amount, listed

_MANY_PASSES, _FEW_TOKENS = 2, 500
_RATES_BY_ROLE = ("embedding_scale", "output_scale")


def notes(result: Data) -> Iterator[str]:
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
    yield "The intervals cover the luck of the seeds, and not that of the validation data."
    if result["looks"] > 1:
        yield (
            f"This is the trial's result number {result['looks']}. The intervals of its newer "
            "comparisons are wider, to allow for the earlier ones."
        )


def _of_match(result: Data) -> Iterator[str]:
    match, candidates = MATCHES[result["match"]], result["candidates"]
    if any(each["slope"] == 0 for each in candidates):
        yield (
            f"The baseline gained nothing from more {match.resource}. So any difference beyond the "
            "noise counts, however small."
        )
    if match.name == "tokens":
        yield "The arms got equal tokens, so whatever spends more on a token has it for nothing."
    if match.is_timed:
        yield "The arms got equal time, so the verdicts hold for this machine and this code."
    for top in [size for each in candidates for size in each["sizes"][-1:]][:1]:
        spent = amount(top["baseline"], match.name)
        yield f"The largest runs had {spent}. A gain often shrinks in larger ones."


def _of_baseline(result: Data) -> Iterator[str]:
    for candidate in result["candidates"]:
        if points := [size["baseline"] for size in candidate["sizes"]]:
            yield from _of_arm("the baseline", points)
            if result["match"] == "flops" and (share := points[-1]["declared_share"]):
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
    if len(sizes) < len(plan["sizes"]):
        yield f"The smallest sizes would give {name} too few steps, and it was not run at those."
    if not within(ratio := theirs["parameters"] / ours["parameters"], SAME):
        yield (
            f"The arms are matched in {match.noun}, but {name} has {ratio:.2g} times the "
            "baseline's parameters."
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
