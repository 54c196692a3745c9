"""What a run folder says about itself, which can be read without the run's plugins."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Self

import attrs
import cattrs
import torch

from lmloom._config.dependencies import fingerprints_of
from lmloom._errors import LmloomError
from lmloom._interfaces.network import Network
from lmloom._interfaces.part import Part
from lmloom._interfaces.spec import Spec, parts_of
from lmloom._registry import distributions
from lmloom._registry.catalog import Entry
from lmloom._registry.discovery import catalog
from lmloom._registry.fingerprints import code_hash
from lmloom._registry.provenance import Provenance
from lmloom._training.checkpoints import base_weights

FORMAT = 2
"""The newest. It adds only base.safetensors, so a run that has no use for that is still 1."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def entries_of(spec: Spec) -> list[Entry]:
    known = catalog()
    entries = (known.entry_for(type(part)) for _, part in parts_of(spec))
    return list(dict.fromkeys(filter(None, entries)))


def code_of(spec: Spec) -> dict[str, str]:
    """A hash for each part that has code of the user's, under its kind and name."""
    classes: dict[type[Part], list[Part]] = {}
    for _, part in parts_of(spec):
        classes.setdefault(type(part), []).append(part)
    namesakes: dict[str, list[Part]] = {}
    for cls, parts in classes.items():
        if code_hash(*parts):
            name = catalog().name_of(cls).rpartition(":")[2]
            namesakes.setdefault(f'{cls.kind} "{name}"', []).extend(parts)
    return {name: code_hash(*parts) or "" for name, parts in namesakes.items()}


def deciding(spec: Spec) -> Spec:
    """Without the callbacks that only watch."""
    changing = tuple(callback for callback in spec.callback if callback.changes_training)
    return attrs.evolve(spec, callback=changing)


def directions_of(spec: Spec) -> dict[str, str]:
    """Training maximises a task's metrics and minimises the loss, whatever else is declared."""
    directions = {}
    for _, part in parts_of(spec):
        for name, direction in part.figure_directions().items():
            if direction not in ("lower", "higher"):
                raise LmloomError(
                    f'{type(part).__name__}.figure_directions gives "{name}" {direction!r}. '
                    'It must be "lower" or "higher".'
                )
            directions[name] = direction
    maximised = spec.task.metrics(spec) if spec.task else ()
    return directions | dict.fromkeys(maximised, "higher") | {"loss": "lower"}


@attrs.frozen(kw_only=True)
class Manifest:
    """It has the fingerprints of each split of the `data`, of what the `tokenizer` has learned, and
    of the `models` that the spec names, and of the user's `code`. Each of the `code_changes` has
    the `step` from which other code was used, and the `changes`.

    FLOPs can be compared only within one `flops_version`.
    """

    format: int = 1
    lmloom: str = attrs.Factory(lambda: distributions.installed().version)
    torch: str = str(torch.__version__)
    parts: list[Provenance]
    data: dict[str, str]
    tokenizer: str
    models: dict[str, str] = attrs.Factory(dict)
    code: dict[str, str] = attrs.Factory(dict)
    code_changes: list[dict[str, Any]] = attrs.Factory(list)
    experiment: str | None
    parameters: int
    metric: str
    directions: dict[str, str] = attrs.Factory(dict)
    outputs: str = ""  # of the head
    masked: bool
    lossless: bool
    flops_version: int = 1
    finished: bool = False
    rows: int = 0  # of the metrics, once it is finished

    @classmethod
    def of(
        cls, model: Network, data: Mapping[str, str], learned: object, experiment: str | None
    ) -> Self:
        return cls(
            format=FORMAT if base_weights(model) else 1,
            parts=[Provenance.of(entry) for entry in entries_of(model.spec)],
            data=dict(data),
            tokenizer=digest(learned),
            models=fingerprints_of(model.spec),
            code=code_of(model.spec),
            experiment=experiment,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            metric=model.spec.metric,
            directions=directions_of(model.spec),
            outputs=model.spec.head.outputs,
            masked=model.spec.objective.masked,
            lossless=model.tokenizer.lossless,
            flops_version=model.flops_version,
        )

    def after(self, code_changes: list[dict[str, Any]]) -> Self:
        """A run of two codes is not the experiment of either."""
        experiment = digest([self.experiment, code_changes]) if code_changes else self.experiment
        return attrs.evolve(self, code_changes=code_changes, experiment=experiment)

    @classmethod
    def parse(cls, table: dict[str, Any]) -> Self:
        """Raises ValueError for anything but what `text` wrote."""
        if table.pop("checksum", None) != digest(table):
            raise ValueError("it does not match its checksum")
        try:
            return cattrs.structure(table, cls)
        except cattrs.BaseValidationError as error:
            raise ValueError(cattrs.transform_error(error, "manifest")[0]) from None

    def text(self) -> str:
        table = attrs.asdict(self)
        return json.dumps(table | {"checksum": digest(table)}, indent=2) + "\n"
