"""The tables that may still change once a model is trained."""

from collections.abc import Mapping
from typing import Any

from lmloom._config.layers import read_layers
from lmloom._config.resolve import RawSpec
from lmloom._errors import LmloomError
from lmloom._interfaces.data import Data
from lmloom._interfaces.head import Task
from lmloom._interfaces.spec import Spec
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog


def adjusted(spec: Spec, overrides: Mapping[str, Any] | None) -> tuple[Data | None, Task | None]:
    """A finished model's reader and task, with `overrides`."""
    data: Any = spec.data or _stand_in(spec)
    if not overrides and not isinstance(data, dict):
        return spec.data, spec.task
    own = {key: value for key, value in {"data": data, "task": spec.task}.items() if value}
    for key in overrides or ():
        if key.partition(".")[0] not in own:
            lacking = key.partition(".")[0] in ("data", "task")
            why = (
                "this model has no such table" if lacking else "keys here start with data. or task."
            )
            raise LmloomError(f"cannot set {key}: {why}")
    if "data.type" in (overrides or ()):
        own["data"] = {"train": {"text": []}}
    raw = RawSpec(read_layers(own, overrides))
    return data and raw.read(Data, "data"), spec.task and raw.read(Task, "task")


def _stand_in(spec: Spec) -> dict[str, Any] | None:
    """A model that was not trained here has its task's reader, or else the default one."""
    if not spec.task and not catalog().matches(Data.kind, DEFAULT):
        return None
    return {"type": spec.task.reader if spec.task else DEFAULT, "train": {"text": []}}
