"""The tables that may still change once a model is trained."""

from collections.abc import Mapping
from typing import Any

from lmloom._errors import LmloomError
from lmloom._interfaces.data import Data
from lmloom._interfaces.task import Task
from lmloom._spec.layers import read_layers
from lmloom._spec.resolve import Draft
from lmloom._spec.schema import Spec


def adjusted(spec: Spec, overrides: Mapping[str, Any] | None) -> tuple[Data | None, Task | None]:
    """A finished model's reader and task, with `overrides`. A task knows a reader to stand in."""
    data: Any = spec.data or (spec.task and {"type": spec.task.reader, "train": {"text": []}})
    if not overrides and not isinstance(data, dict):
        return spec.data, spec.task
    own = {key: value for key, value in {"data": data, "task": spec.task}.items() if value}
    for key in overrides or ():
        if key.partition(".")[0] not in own:
            raise LmloomError(f"cannot set {key}: keys here start with data. or task.")
    if "data.type" in (overrides or ()):
        own["data"] = {"train": {"text": []}}
    draft = Draft(read_layers(own, overrides))
    return data and draft.read(Data, "data"), spec.task and draft.read(Task, "task")
