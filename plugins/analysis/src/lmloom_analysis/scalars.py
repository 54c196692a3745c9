"""A run's history as the named numbers that a dashboard draws."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs


@attrs.define
class Scalars:
    _rows: int = 0
    _steps: dict[str, int] = attrs.Factory(dict)  # the last that was given, by tag

    def restart(self) -> None:
        self._rows, self._steps = 0, {}

    def new_in(
        self, history: Sequence[Mapping[str, Any]]
    ) -> Iterator[tuple[int, dict[str, float]]]:
        """Each row's step, and those of its figures that have not been given yet."""
        for row in history[self._rows :]:
            group, figures = "train", row
            if "validation" in row:
                group, figures = "validation", {**row, **(row["validation"] or {}), "seconds": None}
            tagged = {f"{group}/{k}": v for k, v in figures.items() if isinstance(v, float)}
            if new := {k: v for k, v in tagged.items() if self._steps.get(k, -1) < row["step"]}:
                self._steps |= dict.fromkeys(new, row["step"])
                yield row["step"], new
        self._rows = max(len(history) - 1, 0)  # Callbacks may add to the last one.
