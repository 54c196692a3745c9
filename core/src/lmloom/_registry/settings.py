"""registry.toml: the plugins that a project needs, disables, adds and prefers."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs
from packaging.specifiers import SpecifierSet

from lmloom._errors import SpecError
from lmloom._registry.plugin import Plugin
from lmloom._toml.origins import Layer, Origins
from lmloom._toml.reader import TableReader

ALLOW_CODE_CHANGE = "LMLOOM_ALLOW_CODE_CHANGE"
"""The variable behind `--allow-code-change`, which so reaches every model that a command opens."""


@attrs.frozen(kw_only=True)
class PluginSettings:
    version: str = attrs.field(default="", validator=lambda _, __, value: SpecifierSet(value))
    source: str | None = None
    enabled: bool = True
    module: Path | None = None

    def __attrs_post_init__(self) -> None:
        if self.module and (self.version or self.source):
            raise ValueError("a module is not installed, so it has no version and no source")


@attrs.frozen(kw_only=True)
class Settings:
    plugins: dict[str, PluginSettings] = attrs.Factory(dict)
    preferences: dict[str, str] = attrs.field(factory=dict, alias="prefer")

    def unmet(self, plugins: Iterable[Plugin], folder: Path) -> Iterator[str]:
        """Each needed plugin that is not among `plugins` in a version that will do."""
        versions = {plugin.name: plugin.version or "0" for plugin in plugins}
        for name, wanted in self.plugins.items():
            if not wanted.enabled:
                continue
            source = wanted.source or f"lmloom-{name}{wanted.version}"
            source = str(folder / source) if (folder / source).exists() else source
            install = f"Run: pip install {shlex.quote(source)}"
            if wanted.module:
                if not wanted.module.is_file():
                    yield f"plugins.{name}.module: no file found at {wanted.module}"
            elif (version := versions.get(name)) is None:
                yield f"plugins.{name}: not installed. {install}"
            elif not SpecifierSet(wanted.version).contains(version, prereleases=True):
                yield f"plugins.{name}: {version} is installed, not {wanted.version}. {install}"


def read_settings(path: Path) -> Settings:
    layer = Layer.read(path)
    table = dict(layer.table)
    if isinstance(prefer := table.get("prefer"), dict):
        table["prefer"] = dict(_dotted(prefer))
    reader = TableReader(Origins([layer]))
    settings: Settings = reader.read(Settings, table)
    if reader.problems:
        raise SpecError(layer.label, reader.problems)
    return settings


def _dotted(table: dict[str, object]) -> Iterator[tuple[str, object]]:
    """Without its quotes, TOML takes "encoder.lstm" for a table in a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{rest}", leaf) for rest, leaf in _dotted(value))
        else:
            yield key, value
