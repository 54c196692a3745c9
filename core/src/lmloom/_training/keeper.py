"""Where a run's work is kept: in its folder or, if it has none, in memory."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from lmloom._run.folder import BEST, LATEST, RunFolder
from lmloom._run.tensors import read_weights


class Keeper:
    """Remembers the best weights. With no folder there is nothing to resume from."""

    def log(self, row: Mapping[str, Any]) -> None:
        pass

    def keep_latest(self, model: nn.Module, state: Any) -> None:
        pass

    def keep_best(self, model: nn.Module) -> None:
        self._best = copy.deepcopy(model.state_dict())

    def restore_best(self, model: nn.Module) -> None:
        model.load_state_dict(self._best)

    def whereabouts(self) -> str:
        return "Nothing is saved, as the run has no folder."


class FolderKeeper(Keeper):
    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def log(self, row: Mapping[str, Any]) -> None:
        self.run.log(row)

    def keep_latest(self, model: nn.Module, state: Any) -> None:
        self.run.save(LATEST, model, state)

    def keep_best(self, model: nn.Module) -> None:
        self.run.save(BEST, model)

    def restore_best(self, model: nn.Module) -> None:
        read_weights(self.run.path / BEST, model)

    def whereabouts(self) -> str:
        if self.run.has(BEST) or self.run.has(LATEST):
            return f"The last good checkpoint is in {self.run.path}."
        return "No checkpoint had been saved yet."
