"""A trial's own file: its plan, what each run gave, and the results that it has shown."""

import contextlib
import json
import threading
import time
from pathlib import Path
from typing import Any, Self

import attrs
import cattrs

import lmloom
from lmloom_analysis.folders import write_json
from lmloom_analysis.trials.arms import Outcome

LEDGER, FORMAT = "trial.json", 2

MOST_SIZES = 3

OUTDATED = (
    "This trial was made with an older count of FLOPs, which missed some work, so its arms may not "
    "have got the same. It must be run again, in another folder, to be extended."
)


@attrs.frozen(kw_only=True)
class Plan:
    """Rates are tuned at each of the `rungs`, which are powers of two of the FLOPs of one run.

    `seeds` may yet fall to `fewest_seeds`, if tuning takes more of the budget than was expected.
    """

    rungs: tuple[int, ...]
    seeds: int
    fewest_seeds: int

    @property
    def sizes(self) -> tuple[int, ...]:
        """The rungs that are measured. Earlier ones are left from a smaller budget."""
        return self.rungs[-MOST_SIZES:]


@attrs.define(kw_only=True)
class Ledger:
    """`pilots` and `runs` are filed under the `experiment` of an arm at a size.

    Each of the `looks` lists the comparisons that one result was the first to show. An `outdated`
    ledger has its result and nothing else, as its FLOPs cannot be compared with today's.
    """

    baseline: str = ""
    budget: str = ""
    jobs: int = 1
    threads: int = 1
    plan: Plan | None = None
    arms: list[str] = attrs.Factory(list)  # those that the plan was last found to afford
    stretches: dict[int, int] = attrs.Factory(dict)
    seconds: float = 0.0
    pilots: dict[str, Outcome] = attrs.Factory(dict)
    runs: dict[str, dict[str, Outcome]] = attrs.Factory(dict)
    looks: list[list[str]] = attrs.Factory(list)
    result: dict[str, Any] | None = None
    outdated: bool = False

    @property
    def wanted_seeds(self) -> int:
        """The most that an unclear verdict of the last result has asked for."""
        candidates = self.result["candidates"] if self.result else ()
        return max((each["settle"]["seeds"] for each in candidates if each["settle"]), default=0)

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            table = json.loads((folder / LEDGER).read_bytes())
            if table["format"] > FORMAT:
                raise lmloom.LmloomError(f"{folder} has format {table['format']}. Upgrade lmloom.")
            return cattrs.structure(_from_format_1(table) if table["format"] == 1 else table, cls)
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError, TypeError, KeyError, cattrs.BaseValidationError):
            raise lmloom.LmloomError(
                f"{folder / LEDGER} is damaged. Put a copy back, or choose another folder."
            ) from None


def _from_format_1(table: dict[str, Any]) -> dict[str, Any]:
    """Its verdicts and sentences stay as they were shown."""
    if result := table["result"]:
        result |= {"match": "flops", "notes": [OUTDATED, *result["notes"]]}
    return {"result": result, "outdated": True}


def result_in(folder: Path) -> dict[str, Any]:
    if not (result := (ledger := Ledger.read(folder)).result):
        advice = OUTDATED if ledger.outdated else "Run it again to go on."
        raise lmloom.LmloomError(f"the trial in {folder} has no result yet. {advice}")
    return result


class Books:
    """A ledger that several threads write to, and the clock of the command that has it open."""

    def __init__(self, folder: Path, ledger: Ledger, started: float) -> None:
        self.folder, self.ledger, self.started = folder, ledger, started
        self.last_news = 0.0  # when a line of progress was last shown
        self._earlier, self._lock = ledger.seconds, threading.RLock()
        self._claims: dict[Path, threading.Lock] = {}

    @property
    def plan(self) -> Plan:
        assert self.ledger.plan
        return self.ledger.plan

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def seconds(self) -> float:
        """Of this command, and of those before it."""
        return self._earlier + self.elapsed

    def claim(self, folder: Path) -> contextlib.AbstractContextManager[object]:
        """Two arms may come to the same thing, and then share their runs."""
        with self._lock:
            return self._claims.setdefault(folder, threading.Lock())

    def runs(self, experiment: str) -> dict[str, Outcome]:
        with self._lock:
            return dict(self.ledger.runs.get(experiment, {}))

    def add(self, experiment: str, name: str, outcome: Outcome) -> None:
        with self._lock:
            self.ledger.runs.setdefault(experiment, {})[name] = outcome
            self.save()

    def save(self) -> None:
        with self._lock:
            self.ledger.seconds = self.seconds
            table = attrs.asdict(self.ledger, filter=attrs.filters.exclude("outdated"))
            write_json(self.folder / LEDGER, {"format": FORMAT} | table)
