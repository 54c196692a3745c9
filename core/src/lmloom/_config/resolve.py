"""Lays a user's spec over a preset's, and checks the result."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from lmloom._config.budgets import on_machine
from lmloom._config.layers import overlay, without_length
from lmloom._config.swaps import Swaps
from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.data import Data
from lmloom._interfaces.part import Part
from lmloom._interfaces.preset import Budget, Preset, Statistics
from lmloom._interfaces.source import Files
from lmloom._interfaces.spec import Spec, parts_of
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog
from lmloom._registry.provenance import Provenance
from lmloom._runtime.devices import pick_device
from lmloom._runtime.distributed import World
from lmloom._toml.origins import Key, Layer, Origins
from lmloom._toml.reader import FAILED, TableReader

NOMINAL = Statistics(bytes=10**6, characters=10**6, documents=1)


@attrs.frozen
class RawSpec:
    """A spec as written. `parts` are classes that it may name although no plugin offers them.

    For a run's spec, `provenance` says which plugins its names meant.
    """

    origins: Origins
    parts: Sequence[type[Part]] = ()
    provenance: Sequence[Provenance] = ()

    @property
    def given(self) -> dict[str, Any]:
        return self._combined(Swaps(self.origins, self._class_of))

    def _combined(self, swaps: Swaps) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for layer in self.origins.layers:
            table = overlay(without_length(table, layer.table), layer.table, swaps)
        return swaps.settled(table)

    def refuse_unclear_options(self) -> None:
        """Refuse options that were set for another type of part, and may not suit the new one."""
        self._combined(swaps := Swaps(self.origins, self._class_of))
        if problems := [f"{self.origins.place(key)}: {why}" for key, why in swaps.unclear.items()]:
            raise SpecError(self.origins.main.label, problems)

    def read(self, interface: type, key: str) -> Any:
        """The one part at `key`, or the default of its kind."""
        reader = TableReader(self.origins, self._find)
        part = reader.read(interface, self.given.get(key, DEFAULT), (key,))
        self._refuse(reader)
        return part

    def class_at(self, key: str) -> type | None:
        """The class of the part at `key`, if one is named and can be found."""
        table = self.given.get(key)
        return self._class_of(key, table.get("type") if isinstance(table, Mapping) else table)

    def classes_in(self, key: str, value: Any) -> Iterator[type[Part]]:
        """The class of each part that the `value` of a key names, however deep."""
        kinds = {entry.kind for entry in catalog().entries}

        def walk(key: str, value: Any) -> Iterator[type[Part]]:
            if isinstance(value, Part):
                yield from (type(part) for _, part in parts_of(value))
            elif isinstance(value, Mapping):
                for name, option in value.items():
                    yield from walk(key if name == "type" else name, option)
            elif isinstance(value, list | tuple):
                for entry in value:
                    if key in kinds or not isinstance(entry, str):
                        yield from walk(key, entry)
            elif isinstance(value, type) or key in kinds:
                cls = self._class_of(key, value)
                if cls and issubclass(cls, Part):
                    yield cls

        return walk(key, value)

    def _class_of(self, kind: str, named: Any) -> type | None:
        try:
            named = self._find(_kind_of(kind, named), named) if isinstance(named, str) else named
        except LmloomError:
            return None  # `resolve` will say so, among all else.
        if isinstance(named, Part):
            return type(named)
        return named if isinstance(named, type) else None

    def preset(self, corpus: Statistics = NOMINAL) -> Layer:
        """What the spec's preset proposes. Unless one is named, none needs to be installed."""
        if "preset" not in self.given and not catalog().matches("preset", DEFAULT):
            return Layer("no preset", {})
        preset, budget = self.read(Preset, "preset"), self._budget()
        tables = self._plan(preset, corpus, budget) if budget else preset.fill(corpus, self._named)
        return Layer(f'preset "{catalog().name_of(type(preset))}"', tables)

    def _plan(self, preset: Preset, corpus: Statistics, budget: Budget) -> dict[str, Any]:
        """A variant does not replan the other parts. But another optimizer needs its own rates."""
        layers = [layer for layer in self.origins.layers if layer.role != "variant"]
        baseline = attrs.evolve(self, origins=Origins(layers, self.origins.main))
        tables = preset.plan(corpus, baseline._named, budget)
        if (cls := self.class_at("optimizer")) and cls is not baseline.class_at("optimizer"):
            swapped = baseline._named | {"optimizer": {"type": cls}}
            tables["optimizer"] = preset.plan(corpus, swapped, budget).get("optimizer", {})
        return tables

    @property
    def _named(self) -> dict[str, Any]:
        """The given tables as a preset sees them, with one spelling of each name."""
        given = self.given
        for key, table in given.items():
            name = table.get("type") if isinstance(table, Mapping) else None
            if isinstance(name, str) and (cls := self._class_of(key, name)):
                given[key] = {**table, "type": catalog().name_of(cls)}
        return given

    @property
    def leaves_length_open(self) -> bool:
        """It has a budget, and neither steps nor epochs of its own to win over that."""
        budget, *lengths = (_peek(self.given, ("train", k)) for k in ("budget", "steps", "epochs"))
        return budget is not None and not any(lengths)

    def _budget(self) -> Budget | None:
        budget, device = (_peek(self.given, ("train", key)) for key in ("budget", "device"))
        try:
            parsed, device = Budget.parse(str(budget)), pick_device(str(device or "auto"))
        except (ValueError, LmloomError):
            return None  # `resolve` will say so, among all else.
        return on_machine(parsed, device, World.from_environment().size)

    def as_stored(self) -> Spec:
        """A run's own spec. It opens even if its parts have since learned to refuse each other."""
        spec, reader = self._read_spec(self.given, self.origins)
        self._refuse(reader)
        return spec

    def resolve(self, base: Layer, *, training: bool) -> Spec:
        """The spec over `base`. For `training`, its files and its device must be there too."""
        planned = _peek(self.given, ("train", "budget")) is not None
        table = overlay(base.table, self.given, Swaps(self.origins, self._class_of, planned))
        table.pop("preset", None)
        if "data" not in self.given and not training:
            table.pop("data", None)
        origins = Origins([base, *self.origins.layers], self.origins.main)
        spec, reader = self._read_spec(table, origins)
        if spec is not FAILED:
            if spec.optimizer and not spec.optimizer.scheduled:
                if self.given.get("schedule"):
                    reader.fail(("schedule",), "this optimizer sets its own rates, and takes none")
                spec = attrs.evolve(spec, schedule=None)
            for key, conflict in (*spec.conflicts(), *_untrainable(spec, training=training)):
                reader.fail(key, conflict)
        if training:
            for key, problem in _obstacles(table, origins):
                reader.fail(key, problem)
        self._refuse(reader)
        return spec

    def _read_spec(self, table: dict[str, Any], origins: Origins) -> tuple[Spec, TableReader]:
        catalog()  # A fault in registry.toml is told once, and not for every part.
        table = {"head": {}, "model": {}} | table  # A table with no type is the default part.
        if isinstance(table["model"], Mapping):
            table["model"] = {"embedding": {}, **table["model"]}
        reader = TableReader(origins, self._find)
        return reader.read(Spec, table), reader

    def _find(self, kind: str, name: str) -> type[Part]:
        known = catalog()
        for cls in self.parts:
            if cls.kind == kind and name in (known.name_of(cls), f"python:{cls.__name__}"):
                return cls
        if name.startswith("python:"):
            cls_name = name.removeprefix("python:")
            raise LmloomError(f"no plugin supplies it. Use lmloom.load(..., parts=[{cls_name}]).")
        for record in self.provenance:
            if record.covers(kind, name):
                return record.find(known, name).load()
        return known.find(kind, name).load()

    def _refuse(self, reader: TableReader) -> None:
        if reader.problems:
            raise SpecError(self.origins.main.label, reader.problems)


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
            yield (
                ("objective",),
                f"it predicts {' or '.join(objective.outputs)}, not {head.outputs}",
            )


def _kind_of(option: str, name: str) -> str:
    """An option is mostly named for the kind of part that it takes. If not, the name tells."""
    entries = catalog().entries
    kinds = {entry.kind for entry in entries if entry.answers_to(name)}
    return kinds.pop() if len(kinds) == 1 and all(e.kind != option for e in entries) else option


def _obstacles(table: Mapping[str, Any], origins: Origins) -> Iterator[tuple[Key, str]]:
    """What would stop training here. It reads the raw table, so a typo elsewhere hides nothing."""
    for name in ("data", "optimizer"):
        if table.get(name) is None:
            yield (name,), "missing; training needs this table"
    for split in ("train", "validation", "test", "unlabelled"):
        files = _peek(table, key := ("data", split))
        if isinstance(files, str) and files == "auto":  # A mixture's word, and no path.
            continue
        try:
            Files.parse(files, origins.of(key).folder).sources()
        except LmloomError as error:
            yield key, str(error)
        except (TypeError, ValueError):
            continue  # A fraction, or a value that the reader has already refused.
    if isinstance(device := _peek(table, ("train", "device")), str):
        try:
            pick_device(device)
        except LmloomError as error:
            yield ("train", "device"), str(error)


def _peek(table: Mapping[str, Any], key: tuple[str, str]) -> object:
    section = table.get(key[0])
    if isinstance(section, Data):
        return getattr(section, key[1], None)
    return section.get(key[1]) if isinstance(section, Mapping) else None
