"""A run's history for TensorBoard, as it grows."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

import lmloom


@attrs.define
class _Log:
    writer: Any = None
    rows: int = 0
    steps: dict[str, int] = attrs.Factory(dict)  # the last that is written, by tag


@attrs.frozen
class TensorBoard(lmloom.Callback):
    """Writes the figures of training and of validation as TensorBoard's scalars."""

    folder: Path | None = lmloom.option(None, "By default, tensorboard in the run's folder.")
    _log: _Log = attrs.field(factory=_Log, init=False, eq=False, repr=False)

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if not importlib.util.find_spec("tensorboard"):
            yield "it needs the extra `tensorboard`. Run: pip install tensorboard"

    def on_start(self, progress: lmloom.Progress) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if not (folder := self.folder or (progress.folder and progress.folder / "tensorboard")):
            raise lmloom.LmloomError("the run has no folder, so tensorboard needs its `folder`")
        if not self.folder and folder.is_symlink():
            raise lmloom.LmloomError(f"{folder} is a link. To write there, name it as `folder`.")
        # All is written afresh, in place of whatever a resumed or replaced run has left.
        self._log.writer, self._log.rows = SummaryWriter(folder, purge_step=0, flush_secs=5), 0
        self._log.steps.clear()
        self.on_step(progress)

    def on_step(self, progress: lmloom.Progress) -> None:
        for row in progress.history[self._log.rows :]:
            group, figures = "train", row
            if "validation" in row:
                group, figures = "validation", (row | (row["validation"] or {}) | {"seconds": None})
            for name, value in figures.items():
                tag = f"{group}/{name}"
                if isinstance(value, float) and self._log.steps.get(tag, -1) < row["step"]:
                    self._log.writer.add_scalar(tag, value, row["step"])
                    self._log.steps[tag] = row["step"]
        self._log.rows = max(len(progress.history) - 1, 0)  # Callbacks may add to the last one.

    def on_end(self, progress: lmloom.Progress) -> None:
        self.on_step(progress)
        self._log.writer.close()

    on_evaluate = on_step
