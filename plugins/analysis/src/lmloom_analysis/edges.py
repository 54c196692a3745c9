"""A best value with nothing tried beyond it may not be the best that there is."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import lmloom
from lmloom_analysis.arms import Arm
from lmloom_analysis.ledger import read_ledger
from lmloom_analysis.settings import Settings, is_number, shown


def notes(group: Sequence[Arm]) -> Iterator[str]:
    """For each arm that had its settings chosen, and for the winner of a longer grid."""
    failed = {sweep: _failed(sweep) for sweep in {arm.first.sweep for arm in group}}
    for arm in group:
        yield from _edges(arm, arm.rivals, failed[arm.first.sweep], fewest=2)
    yield from _edges(group[0], group[1:], failed[group[0].first.sweep], fewest=3)


def _edges(best: Arm, beaten: Sequence[Arm], failed: list[Settings], fewest: int) -> Iterator[str]:
    own = best.first.cell or best.first.settings
    siblings = (arm.first for arm in beaten if arm.first.sweep == best.first.sweep)
    others: list[Settings] = [run.cell or run.settings for run in siblings]
    others += failed if others else []
    for key, value in own.items():
        tried = {each[key] for each in others if _differs_in_one_number(own, each, key)}
        if len(tried) + 1 < fewest or not (is_number(value) and value):  # 0 is often a limit.
            continue
        for end, beyond, extreme in (("lowest", "lower", min), ("highest", "higher", max)):
            if extreme(value, *tried) == value:
                yield (
                    f"The best {key} for {best.name} is {shown(value)}, the {end} that was tried. "
                    f"A {beyond} one may be better."
                )


def _failed(sweep: Path | None) -> list[Settings]:
    """A rate that diverged shows an edge as well as one that lost."""
    with contextlib.suppress(lmloom.LmloomError):
        entries = read_ledger(sweep) if sweep else []
        return [entry.settings for entry in entries if entry.error]
    return []


def _differs_in_one_number(one: Settings, other: Settings, key: str) -> bool:
    changed = {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}
    return changed == {key} and is_number(other.get(key))
