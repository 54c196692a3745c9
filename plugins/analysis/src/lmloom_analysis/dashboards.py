"""A run's history for TensorBoard or for Weights & Biases, as it grows."""

import importlib.util
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import lmloom


@attrs.define
class _Log:
    """A dashboard's writer, and how much of the history it has been given."""

    writer: Any = None
    _rows: int = 0
    _steps: dict[str, int] = attrs.Factory(dict)  # the last that was given, by tag

    def start(self, writer: Any) -> None:
        self.writer, self._rows, self._steps = writer, 0, {}

    def news(self, history: Sequence[Mapping[str, Any]]) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield each row's step, and those of its figures that have not been given yet."""
        for row in history[self._rows :]:
            group, figures = "train", row
            if "validation" in row:
                group, figures = "validation", {**row, **(row["validation"] or {}), "seconds": None}
            tagged = {f"{group}/{k}": v for k, v in figures.items() if isinstance(v, float)}
            if new := {k: v for k, v in tagged.items() if self._steps.get(k, -1) < row["step"]}:
                self._steps |= dict.fromkeys(new, row["step"])
                yield row["step"], new
        self._rows = max(len(history) - 1, 0)  # Callbacks may add to the last one.


@attrs.frozen
class TensorBoard(lmloom.Callback):
    """Writes the figures of training and of validation as TensorBoard's scalars."""

    folder: Path | None = lmloom.option(None, "By default, tensorboard in the run's folder.")
    _log: _Log = attrs.field(factory=_Log, init=False, eq=False, repr=False)

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        return _missing("tensorboard")

    def on_start(self, progress: lmloom.Progress) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = self.folder or (progress.folder and progress.folder / "tensorboard")
        if not folder:
            raise lmloom.LmloomError("the run has no folder, so tensorboard needs its `folder`")
        if not self.folder and folder.is_symlink():
            raise lmloom.LmloomError(f"{folder} is a link. To write there, name it as `folder`.")
        # All is written afresh, in place of whatever a resumed or replaced run has left.
        self._log.start(SummaryWriter(folder, purge_step=0, flush_secs=5))
        self.on_step(progress)

    def on_step(self, progress: lmloom.Progress) -> None:
        for step, figures in self._log.news(progress.history):
            for tag, value in figures.items():
                self._log.writer.add_scalar(tag, value, step)

    def on_end(self, progress: lmloom.Progress) -> None:
        self.on_step(progress)
        self._log.writer.close()

    on_evaluate = on_step


@attrs.frozen
class WeightsAndBiases(lmloom.Callback):
    """Sends the spec, and the figures of training and of validation, to Weights & Biases.

    Its other settings, such as the key, come from wandb's own variables and files.
    """

    project: str = lmloom.option("lmloom", "Its project.")
    name: str | None = lmloom.option(None, "By default, that of the run's folder.")
    offline: bool = lmloom.option(False, "Only write to `wandb` in the run, for `wandb sync`.")
    _log: _Log = attrs.field(factory=_Log, init=False, eq=False, repr=False)

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        return _missing("wandb")

    def on_start(self, progress: lmloom.Progress) -> None:
        """A resumed run is a new one there, with all of the history, in the same group."""
        import wandb

        folder, self._log.writer = progress.folder, None
        if folder and (folder / "wandb").is_symlink():
            raise lmloom.LmloomError(f"{folder / 'wandb'} is a link. Remove it.")
        name = self.name or (folder.resolve().name if folder else None)
        try:
            run = wandb.init(
                project=self.project,
                name=name,
                group=name,
                dir=folder,
                config=lmloom.as_table(attrs.evolve(progress.model.spec, callback=())),
                mode="offline" if self.offline else None,
                reinit="create_new",
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise lmloom.LmloomError(f"wandb cannot start: {error}") from None
        self._log.start(run)
        self.on_step(progress)

    def on_step(self, progress: lmloom.Progress) -> None:
        for step, figures in self._log.news(progress.history):
            self._log.writer.log(figures, step=step)

    def on_end(self, progress: lmloom.Progress) -> None:
        if self._log.writer:
            self.on_step(progress)
            self._log.writer.finish()

    on_evaluate = on_step


def _missing(package: str) -> Iterable[str]:
    if not importlib.util.find_spec(package):
        yield f"it needs the extra `{package}`. Run: pip install {package}"
