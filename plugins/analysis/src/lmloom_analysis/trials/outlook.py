"""What to expect of a much larger run, from a candidate's measurements alone.

It reads a candidate as a trial's result has it, so stored results can be judged again. It never
looks at a part's name or class. docs/explanation/trials.md states the rule in words.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from lmloom_analysis.trials.verdicts import SAME
from lmloom_analysis.trials.wording import bounds_of

Data = Mapping[str, Any]
Outlook = Literal["promising", "unpromising", "level", "unknown"]
Record = Mapping[Outlook, tuple[int, int]]

RECORD: Record = {"level": (3, 7), "unpromising": (1, 1)}
"""How often each outlook was right on the panel's unseen half, and how often it was given."""

PROBES = ("recall", "in_context", "longer")  # those that the rule reads
FEWEST_TOKENS, FEWEST_PARAMETERS, MOST_PASSES = 500_000, 1_000_000, 2
RECALLS = 1.2  # nats, at most
KEPT = 0.5  # of a difference
NEAR, AHEAD = 1.25, 4  # times the compute


def outlook_of(candidate: Data, result: Data) -> tuple[Outlook, list[str]]:
    """The outlook, and sentences that say what led to it and how often it has been right."""
    outlook, reasons = _judged(candidate, result)
    if outlook in RECORD:
        right, given = RECORD[outlook]
        reasons.append(
            f"On ideas with a published result, this outlook was right {right} of {given} times."
        )
    elif outlook != "unknown":
        reasons.append("No idea that was tested blind got this outlook, so it has no record.")
    return outlook, reasons


def _judged(candidate: Data, result: Data) -> tuple[Outlook, list[str]]:
    if candidate["obstacle"]:
        return "unknown", ["There is no verdict to go by."]
    if any(bounds_of(candidate).values()):
        return "unknown", ["An upper bound does not show how the true loss changes with size."]
    profile, verdict = candidate["profile"], candidate["verdict"]
    recall = profile.get("recall", {})
    if recall.get("verdict") == "worse" and recall["baseline"] <= RECALLS:
        theirs = "diverges" if recall["candidate"] is None else f"gets {recall['candidate']:.2f}"
        return "unpromising", [
            f"It loses recall: on the synthetic task the baseline gets {recall['baseline']:.2f} "
            f"nats, and it {theirs}."
        ]
    if thin := _too_thin(candidate, result):
        return "unknown", [thin]

    sign, sizes = 1 if result["direction"] == "lower" else -1, candidate["sizes"]
    gaps = [sign * size["difference"]["mean"] for size in sizes]
    first, last, ahead = gaps[0], gaps[-1], _ahead(gaps, [size["flops"] for size in sizes])
    longer, margin = profile["longer"]["difference"]["mean"], candidate["slope"] * math.log(SAME)
    reasons = [f"Its verdict is {verdict}, with a difference of {sign * last:+.3f}."]
    if candidate["trend"]:
        reasons.append(
            f"That is {sign * first:+.3f} at the smallest size, and heads for {sign * ahead:+.3f} "
            f"at {AHEAD} times the largest."
        )
    else:
        ahead = last

    if verdict == "worse":
        if ahead <= 0:
            return "unknown", [*reasons, "So it may catch up."]
        return "unpromising", reasons
    if verdict == "better" or (candidate["trend"] and ahead < -margin):
        if ahead >= 0:
            return "unknown", [*reasons, "So its gain may not outlast a larger size."]
        if "in_context" not in profile:
            return "unknown", [*reasons, "But the profile has no in_context."]
        if profile["in_context"].get("verdict") == "worse":
            return "unknown", [*reasons, "But it is worse on tokens that its context foretells."]
        reasons.append(
            f"At the smallest size, four times the tokens take it from {sign * first:+.3f} to "
            f"{sign * longer:+.3f}."
        )
        if longer > max(KEPT * first, first):
            return "unknown", [*reasons, "So its gain may not outlast longer training."]
        return "promising", reasons
    if candidate["trend"]:
        if ahead > margin:
            return "unpromising", reasons
        return "unknown", [*reasons, "That is small, but it is still changing with size."]
    reach = max(abs(sizes[-1]["difference"][end]) for end in ("low", "high"))
    if verdict == "same" or (abs(last) <= margin and reach <= candidate["slope"] * math.log(NEAR)):
        return "level", [*reasons, f"That is worth less than {SAME}× as much training."]
    return "unknown", [*reasons, "More seeds or a larger size may settle that."]


def _ahead(gaps: Sequence[float], flops: Sequence[float]) -> float:
    """Carry a difference on to a larger size, if it has moved the same way twice.

    It never speeds up, and if it has slowed down it goes on slowing by the same factor.
    """
    if len(gaps) < 3:
        return gaps[-1]
    before, now = ((gaps[n] - gaps[n - 1]) / math.log(flops[n] / flops[n - 1]) for n in (-2, -1))
    if before * now <= 0:
        return gaps[-1]
    return gaps[-1] + now * min(now / before, 1) * math.log(AHEAD)


def _too_thin(candidate: Data, result: Data) -> str | None:
    """Why the trial is too unlike the large runs to speak for them, if it is."""
    profile, top = candidate["profile"], candidate["sizes"][-1]["baseline"]
    if "task" in result["spec"] or "from" in result["spec"]["model"]:
        return "There is an outlook only for training a language model from scratch."
    if any(candidate["free_models"].values()):
        return "Only one arm learns from another model, whose training cost it nothing."
    if len(candidate["sizes"]) < 2 or top["tokens"] < FEWEST_TOKENS:
        return f"An outlook needs two sizes, and runs of {FEWEST_TOKENS:,} tokens."
    if top["passes"] > MOST_PASSES:
        return f"Its runs read their text {top['passes']:.2g} times, which a large run would not."
    if top["parameters"] < FEWEST_PARAMETERS:
        return (
            f"The baseline has fewer than {FEWEST_PARAMETERS:,} parameters, with any table of "
            "n-grams. In such a model, what learns common pairs of tokens sooner wins."
        )
    if not candidate["slope"]:
        return "The baseline gained nothing from its larger sizes."
    if missing := [name for name in ("recall", "longer") if name not in profile]:
        return f"The profile has no {' and no '.join(missing)}."
    if (own := profile["recall"]["baseline"]) is None or own > RECALLS:
        return "The baseline does not learn to recall, which a large model would."
    if profile["longer"]["difference"]["mean"] is None:
        return "A longer run diverged."
    return None
