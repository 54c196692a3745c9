"""A sweep's own file, which lists its runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import cattrs

import lmloom
from lmloom_analysis.folders import write_json

LEDGER, FORMAT = "sweep.json", 1


class Damaged(lmloom.LmloomError):
    pass


@attrs.define(kw_only=True)
class Entry:
    """`folder` is relative to the sweep's. `settings` has the values of the keys that vary."""

    folder: str
    settings: dict[str, Any]
    seed: int
    experiment: str
    error: str | None = None
    plan: dict[str, Any] | None = None  # the steps that a budget came to, and for what


def write_ledger(sweep: Path, entries: Sequence[Entry]) -> None:
    write_json(sweep / LEDGER, {"format": FORMAT, "runs": [*map(attrs.asdict, entries)]})


def read_ledger(sweep: Path) -> list[Entry]:
    try:
        table = json.loads((sweep / LEDGER).read_bytes())
        if table["format"] > FORMAT:
            raise lmloom.LmloomError(f"{sweep} has format {table['format']}. Upgrade lmloom.")
        return cattrs.structure(table["runs"], list[Entry])
    except (OSError, ValueError, TypeError, KeyError, cattrs.BaseValidationError):
        raise Damaged(f"{sweep / LEDGER} is damaged. Run the sweep again.") from None
