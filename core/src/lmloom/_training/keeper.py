"""Where a run's work is kept: in its folder or, if it has none, in memory."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lmloom._storage.folder import BEST, LATEST, Description, Rows, RunFolder


class Keeper:
    """Remembers the best weights. With no folder there is nothing to resume from."""

    folder: Path | None = None

    def start(self, *, resumed: bool) -> None:
        pass

    def log(self, row: Mapping[str, Any]) -> None:
        pass

    def keep_latest(self, model: nn.Module, state: Any) -> None:
        pass

    def keep_best(self, model: nn.Module) -> None:
        self._best = copy.deepcopy(model.state_dict())

    def finish(self, model: nn.Module) -> None:
        """Leave the best weights in the model."""
        model.load_state_dict(self._best)

    def whereabouts(self) -> str:
        return "The run has no folder, so nothing is saved."


class Follower(Keeper):
    """Keeps nothing, as the leader of its team does."""

    def keep_best(self, model: nn.Module) -> None:
        pass

    def finish(self, model: nn.Module) -> None:
        pass

    def whereabouts(self) -> str:
        return "The first process keeps the checkpoints."


class FolderKeeper(Keeper):
    """A run that it replaces stays as it is until there is a checkpoint to put in its place."""

    def __init__(self, run: RunFolder, description: Description, history: Rows) -> None:
        self.run, self.description, self.history = run, description, history
        self.folder, self.begun = run.path, False

    def start(self, *, resumed: bool) -> None:
        self.begun = resumed or not self.run.has_weights
        if self.begun:
            (self.run.redescribe if resumed else self.run.replace)(self.description, self.history)

    def log(self, row: Mapping[str, Any]) -> None:
        if self.begun:
            self.run.log(row)

    def keep_latest(self, model: nn.Module, state: Any) -> None:
        if self.begun:
            self.run.save(LATEST, model, state)
        else:
            self.run.replace(self.description, self.history, LATEST, model, state)
            self.begun = True

    def keep_best(self, model: nn.Module) -> None:
        self.run.save(BEST, model)

    def finish(self, model: nn.Module) -> None:
        self.run.checkpoint(BEST).fill(model)
        self.run.finish()

    def whereabouts(self) -> str:
        if not self.begun:
            return f"The earlier run in {self.run.path} is untouched."
        if self.run.has_weights:
            return f"The last good checkpoint is in {self.run.path}."
        return "No checkpoint had been saved yet."
