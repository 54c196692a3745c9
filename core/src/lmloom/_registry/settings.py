"""registry.toml: the plugins that a project needs, disables, adds and prefers."""

from pathlib import Path

import attrs
from packaging.specifiers import SpecifierSet

from lmloom._errors import SpecError
from lmloom._tables.origins import Layer, Origins
from lmloom._tables.reader import TableReader


@attrs.frozen(kw_only=True)
class PluginSettings:
    version: str = attrs.field(default="", validator=lambda _, __, value: SpecifierSet(value))
    source: str | None = None
    enabled: bool = True
    module: Path | None = None


@attrs.frozen(kw_only=True)
class Settings:
    plugins: dict[str, PluginSettings] = attrs.Factory(dict)
    prefer: dict[str, str] = attrs.Factory(dict)


def read_settings(path: Path) -> Settings:
    layer = Layer.read(path)
    reader = TableReader(Origins([layer]))
    settings: Settings = reader.read(Settings, layer.table)
    if reader.problems:
        raise SpecError(layer.label, reader.problems)
    return settings
