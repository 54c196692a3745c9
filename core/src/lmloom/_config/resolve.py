"""Lays a user's spec over a preset's, and checks the result."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import attrs
import torch

from lmloom._config.layers import Swaps, merge_layers, overlay, read_layers
from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.corpus import HELD_OUT
from lmloom._interfaces.data import Data, ExampleData
from lmloom._interfaces.head import Task
from lmloom._interfaces.part import Key, Part, options_of
from lmloom._interfaces.preset import Budget, Preset, Statistics
from lmloom._interfaces.source import Files
from lmloom._interfaces.spec import Spec, parts_of
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog
from lmloom._runtime.devices import has_bfloat16, matrix_rate, pick_device
from lmloom._runtime.distributed import World
from lmloom._toml import FAILED, Layer, Origins, TableReader

NOMINAL = Statistics(bytes=10**6, characters=10**6, documents=1)


def find_part(kind: str, name: str) -> type[Part]:
    """The installed part of that name."""
    if name.startswith("python:"):
        cls = name.removeprefix("python:")
        raise LmloomError(f"no plugin supplies it. Use lmloom.load(..., parts=[{cls}]).")
    return catalog().find(kind, name).load()


@attrs.frozen(slots=False)
class RawSpec:
    """A spec as written, in layers. `find` gives the class that a kind and a name stand for."""

    origins: Origins
    find: Callable[[str, str], type[Part]] = find_part

    @functools.cached_property
    def _merged(self) -> tuple[dict[str, Any], dict[Key, str]]:
        swaps = Swaps(self.origins, self._class_of)
        return merge_layers(self.origins.layers, swaps), swaps.unclear

    @property
    def given(self) -> Mapping[str, Any]:
        """The layers merged into one table, which is not yet checked."""
        return self._merged[0]

    def with_layers(self, *layers: Layer) -> Self:
        return attrs.evolve(self, origins=Origins(layers, self.origins.main))

    def at(self, *key: str) -> Any:
        """The given value at a key such as ("train", "budget"), or None."""
        return _peek(self.given, key)

    def refuse_unclear_options(self) -> None:
        """Refuse options that were set for another type of part, and may not suit the new one."""
        _, unclear = self._merged
        if unclear:
            problems = (f"{self.origins.place(key)}: {why}" for key, why in unclear.items())
            raise SpecError(self.origins.main.label, problems)

    @property
    def leaves_length_open(self) -> bool:
        """Whether it has a budget, and neither steps nor epochs of its own to win over that."""
        has_length = self.at("train", "steps") or self.at("train", "epochs")
        return self.at("train", "budget") is not None and not has_length

    # The parts that it names

    def class_at(self, *key: str) -> type | None:
        """The class of the part at a key, if one is named and can be found."""
        table = self.at(*key)
        return self._class_of(key[-1], table.get("type") if isinstance(table, Mapping) else table)

    def classes_in(self, key: str, value: Any) -> Iterator[type[Part]]:
        """The class of each part that the `value` of a key names, however deep."""
        if isinstance(value, Part):
            yield from (type(part) for _, part in parts_of(value))
        elif isinstance(value, Mapping):
            for name, option in value.items():
                yield from self.classes_in(key if name == "type" else name, option)
        elif isinstance(value, list | tuple):
            takes_names = key in catalog().kinds
            for entry in value:
                if takes_names or not isinstance(entry, str):
                    yield from self.classes_in(key, entry)
        elif isinstance(value, type) or (isinstance(value, str) and key in catalog().kinds):
            cls = self._class_of(key, value)
            if cls and issubclass(cls, Part):
                yield cls

    def _class_of(self, kind: str, named: Any) -> type | None:
        if isinstance(named, str):
            try:
                return self.find(_kind_of(kind, named), named)
            except LmloomError:
                return None  # `resolve` will say so, among all else.
        if isinstance(named, Part):
            return type(named)
        return named if isinstance(named, type) else None

    # The preset

    def preset(self, corpus: Statistics = NOMINAL) -> Layer:
        """What the spec's preset proposes. Unless one is named, none needs to be installed."""
        if "preset" not in self.given and not catalog().matches("preset", DEFAULT):
            return Layer("no preset", {})
        preset, budget = self.read(Preset, "preset"), self._budget()
        tables = (
            self._plan(preset, corpus, budget) if budget else preset.fill(corpus, self._named())
        )
        return Layer(f'preset "{catalog().name_of(type(preset))}"', tables)

    def _plan(self, preset: Preset, corpus: Statistics, budget: Budget) -> dict[str, Any]:
        """Plan for a budget, as if there were no variant. But its optimizer gets its own rates."""
        layers = [layer for layer in self.origins.layers if layer.role != "variant"]
        has_variant = any(layer.table for layer in self.origins.layers if layer.role == "variant")
        baseline = self.with_layers(*layers) if has_variant else self
        tables = preset.plan(corpus, baseline._named(), budget)
        if has_variant:
            tables = preset.vary(tables, self._named())
        optimizer = self.class_at("optimizer")
        if optimizer and optimizer is not baseline.class_at("optimizer"):
            swapped = baseline._named() | {"optimizer": {"type": optimizer}}
            tables["optimizer"] = preset.plan(corpus, swapped, budget).get("optimizer", {})
        return tables

    def _named(self) -> dict[str, Any]:
        """A copy of the given tables for a preset, with one spelling of each name."""
        tables = {k: dict(v) if isinstance(v, Mapping) else v for k, v in self.given.items()}
        for key, table in tables.items():
            if isinstance(self.at(key, "type"), str) and (cls := self.class_at(key)):
                table["type"] = catalog().name_of(cls)
        return tables

    def _budget(self) -> Budget | None:
        try:
            budget = Budget.parse(str(self.at("train", "budget")))
            device = pick_device(str(self.at("train", "device") or "auto"))
        except (ValueError, LmloomError):
            return None  # There is none, or `resolve` will say what is wrong.
        budget = attrs.evolve(budget, for_trial=self.at("train", "plan_for") == "trial")
        return on_machine(budget, device, World.from_environment().size)

    # Reading

    def read(self, interface: type, key: str) -> Any:
        """Read the one part at `key`, or the default of its kind."""
        reader = TableReader(self.origins, self.find)
        part = reader.read(interface, self.given.get(key, DEFAULT), (key,))
        reader.refuse()
        return part

    def resolve(self, base: Layer, *, training: bool) -> Spec:
        """Read and check the spec over `base`. For `training`, its files and device must exist."""
        table = overlay(base.table, self.given, Swaps(self.origins, self._class_of, planned=True))
        table.pop("preset", None)
        if "data" not in self.given and not training:
            table.pop("data", None)
        reader = TableReader(Origins([base, *self.origins.layers], self.origins.main), self.find)
        spec = spec_from(table, reader)
        if spec is not FAILED:
            if spec.optimizer and not spec.optimizer.scheduled:
                if self.given.get("schedule"):
                    reader.fail(("schedule",), "this optimizer sets its own rates, and takes none")
                spec = attrs.evolve(spec, schedule=None)
            for key, conflict in (*spec.conflicts(), *_untrainable(spec, training=training)):
                reader.fail(key, conflict)
        if training:
            for key, problem in self._obstacles(table, reader.origins):
                reader.fail(key, problem)
        if not base.table and any(": missing;" in problem for problem in reader.problems):
            reader.read(Preset, self.given.get("preset", DEFAULT), ("preset",))  # It may be absent.
        reader.refuse()
        return spec

    def _obstacles(self, table: Mapping[str, Any], origins: Origins) -> Iterator[tuple[Key, str]]:
        """What would stop training here. It reads the raw table, so that a typo hides nothing."""
        for name in ("data", "optimizer"):
            if table.get(name) is None:
                yield (name,), "missing; training needs this table"
        named = _peek(table, ("data", "type")) or table.get("data")
        options = options_of(self._class_of("data", named) or ExampleData)
        for split in [name for name in ("train", *HELD_OUT, "unlabelled") if name in options]:
            key = ("data", split)
            try:
                files = TableReader(origins).read(options[split].type, _peek(table, key), key)
                if isinstance(files, Files):
                    files.sources()
            except LmloomError as error:
                yield key, str(error)
        if isinstance(device := _peek(table, ("train", "device")), str):
            try:
                pick_device(device)
            except LmloomError as error:
                yield ("train", "device"), str(error)


def spec_from(table: Mapping[str, Any], reader: TableReader) -> Spec:
    """Read a whole table, without asking whether its parts suit each other."""
    catalog()  # A fault in registry.toml is told once, and not for every part.
    table = {"head": {}, "model": {}, **table}  # A table with no type is the default part.
    if isinstance(table["model"], Mapping):
        table["model"] = {"embedding": {}, **table["model"]}
    if isinstance(table.get("chat_template"), Mapping):
        table["chat_template"] = {"type": DEFAULT, **table["chat_template"]}
    spec: Spec = reader.read(Spec, table)
    return spec


def adjusted(spec: Spec, overrides: Mapping[str, Any]) -> tuple[Data | None, Task | None]:
    """A finished model's reader and task, the two tables that `overrides` may still change."""
    data: Any = spec.data
    if data and not overrides:
        return data, spec.task
    if not data and (spec.task or catalog().matches(Data.kind, DEFAULT)):
        data = {"type": spec.task.reader if spec.task else DEFAULT, "train": {"text": []}}
    own = {key: value for key, value in {"data": data, "task": spec.task}.items() if value}
    for key in overrides:
        table = key.partition(".")[0]
        if table not in ("data", "task"):
            raise LmloomError(f"cannot set {key}: keys here start with data. or task.")
        if table not in own:
            raise LmloomError(f"cannot set {key}: this model has no such table")
    if "data.type" in overrides:
        own["data"] = {"train": {"text": []}}
    raw = RawSpec(read_layers(own, overrides))
    return data and raw.read(Data, "data"), spec.task and raw.read(Task, "task")


def on_machine(budget: Budget, device: torch.device, processes: int) -> Budget:
    """Add what this machine can do to a budget. The rate is coarse, so like machines plan alike."""
    if not budget.seconds:
        return attrs.evolve(budget, device=device.type)
    bfloat16 = has_bfloat16(device)
    rate = matrix_rate(device, bfloat16=bfloat16 and device.type != "cpu") * processes
    coarse = 2.0 ** round(math.log2(rate))
    return attrs.evolve(
        budget, device=device.type, rate=coarse, bfloat16=bfloat16, processes=processes
    )


def _untrainable(spec: Spec, *, training: bool) -> Iterator[tuple[Key, str]]:
    """Why the objective cannot train the head. It may list the head's outputs, or be implied."""
    head, objective = spec.head, spec.objective
    if head.outputs == "none":
        if training:
            yield ("head",), "a model needs a head to train"
    elif head.outputs not in objective.outputs:
        implied, entry = head.implies.get("objective"), catalog().entry_for(type(objective))
        name = implied.get("type") if isinstance(implied, Mapping) else implied
        if not (entry and isinstance(name, str) and entry.answers_to(name)):
            predicted = " or ".join(objective.outputs)
            yield ("objective",), f"it predicts {predicted}, not {head.outputs}"


def _kind_of(option: str, name: str) -> str:
    """The kind of part that an option takes. It is mostly named for that, or else `name` tells."""
    known = catalog()
    if option in known.kinds:
        return option
    kinds = {entry.kind for entry in known.entries if entry.answers_to(name)}
    return kinds.pop() if len(kinds) == 1 else option


def _peek(value: Any, key: Sequence[str]) -> Any:
    for step in key:
        if isinstance(value, Data):
            value = getattr(value, step, None)
        else:
            value = value.get(step) if isinstance(value, Mapping) else None
    return value
