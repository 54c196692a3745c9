"""The parts that plugins offer."""

import inspect
import pkgutil
from collections.abc import Iterable, Mapping

import attrs

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.part import Part

DEFAULT = "default"


@attrs.frozen
class Plugin:
    """A plugin's entry-point name, and its distribution unless it is a single file."""

    name: str
    distribution: str | None = None
    version: str | None = None


@attrs.frozen
class Entry:
    kind: str
    name: str
    target: type[Part] | str
    summary: str
    default: bool
    plugin: Plugin

    @property
    def qualified_name(self) -> str:
        return f"{self.plugin.name}:{self.name}"

    def load(self) -> type[Part]:
        try:
            cls = pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target
        except (ImportError, AttributeError) as error:
            raise LmloomError(
                f'cannot load {self.kind} "{self.qualified_name}": {error}'
            ) from error
        if not (isinstance(cls, type) and issubclass(cls, Part)):
            raise LmloomError(f'{self.kind} "{self.qualified_name}" is not an lmloom.Part')
        return cls

    def offers(self, cls: type) -> bool:
        """Whether this is the entry for `cls`, found without importing other packages' parts."""
        if isinstance(self.target, str) and not self.target.endswith(f":{cls.__qualname__}"):
            return False
        return self.load() is cls


@attrs.define
class Registry:
    """What a plugin's `lmloom_register` hook receives."""

    _plugin: Plugin
    _entries: list[Entry]

    def add(
        self,
        kind: str,
        name: str,
        part: type[Part] | str,
        summary: str = "",
        *,
        default: bool = False,
    ) -> None:
        """Offer a part, as its class or as "module:Class", which is imported only when used.

        With `default` it also answers to the name "default".
        """
        if not summary and not isinstance(part, str):
            summary = inspect.cleandoc(part.__doc__ or "").partition("\n")[0]
        self._entries.append(Entry(kind, name, part, summary, default, self._plugin))


class Catalog:
    """Every offered part, in an order that does not depend on how the plugins were installed."""

    def __init__(self, entries: Iterable[Entry], prefer: Mapping[str, str]) -> None:
        self.entries = sorted(entries, key=lambda e: (e.kind, e.name, e.plugin.name))
        self.prefer = prefer

    def of_kind(self, kind: str) -> list[Entry]:
        if entries := [entry for entry in self.entries if entry.kind == kind]:
            return entries
        kinds = (entry.kind for entry in self.entries)
        raise LmloomError(
            f'no installed plugin has a part of kind "{kind}". {suggest(kind, kinds)}'
        )

    def matches(self, kind: str, name: str) -> list[Entry]:
        return [
            entry
            for entry in self.entries
            if entry.kind == kind
            and (name in (entry.name, entry.qualified_name) or (entry.default and name == DEFAULT))
        ]

    def find(self, kind: str, name: str) -> Entry:
        """The part called "name" or "plugin:name"."""
        matches = self.matches(kind, name)
        if not matches:
            names = [entry.name for entry in self.entries if entry.kind == kind]
            advice = suggest(name, names) if names else "Install a plugin that supplies one."
            raise LmloomError(f'no {kind} named "{name}". {advice}')
        preferred = [e for e in matches if e.plugin.name == self.prefer.get(f"{kind}.{name}")]
        first, *rivals = preferred or matches
        if rivals:
            plugins = " and ".join(entry.plugin.name for entry in matches)
            raise LmloomError(
                f'{plugins} each supply {kind} "{name}". Write "{first.qualified_name}", or put '
                f'"{kind}.{name}" = "{first.plugin.name}" under [prefer] in registry.toml.'
            )
        return first

    def entry_for(self, cls: type) -> Entry | None:
        return next((entry for entry in self.entries if entry.offers(cls)), None)

    def name_of(self, cls: type) -> str:
        """What a spec's `type` calls `cls`. A class that was never registered has its own name."""
        entry = self.entry_for(cls)
        if entry is None:
            return f"python:{cls.__name__}"
        return (
            entry.qualified_name if self.matches(entry.kind, entry.name) != [entry] else entry.name
        )
