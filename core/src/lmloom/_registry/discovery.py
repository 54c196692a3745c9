"""Finds the plugins, and loads them one by one, so that a broken one costs only its own parts.

A project's registry.toml says which plugins it needs, disables, adds and prefers.
"""

import contextlib
import difflib
import functools
import importlib.metadata
import importlib.util
import os
import shlex
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import attrs
import pluggy
from packaging.specifiers import SpecifierSet

from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.source import is_run_folder
from lmloom._registry.catalog import Catalog, Entry, Plugin, Registry
from lmloom._toml import Layer, Origins, TableReader

hookimpl = pluggy.HookimplMarker("lmloom")
hookspec = pluggy.HookspecMarker("lmloom")

_LOADING = threading.RLock()  # Another thread must not see a plugin that is half loaded.


class Hooks:
    @hookspec
    def lmloom_register(self, registry: Registry) -> None:
        """Offer parts with `registry.add`."""


def catalog() -> Catalog:
    """The installed parts, under the settings in $LMLOOM_REGISTRY or in ./registry.toml.

    A plugin may ask for it while being imported, to subclass another's part. It then gets the
    parts of all the others.
    """
    path = _settings_file()
    modified = path.stat().st_mtime_ns if path and path.exists() else 0
    with _LOADING:
        known = _discover(path, modified)
        for plugin in known.plugins:
            if plugin.state == "waiting":
                known.add(_register(plugin))
    return known


def _settings_file() -> Path | None:
    if named := os.environ.get("LMLOOM_REGISTRY"):
        return Path(named).absolute()
    if not os.path.exists("registry.toml"):
        return None
    path = Path("registry.toml").absolute()
    if is_run_folder(path.parent):  # Settings can name code, and a run may come from anyone.
        warnings.warn("registry.toml is ignored, because this is a run folder", stacklevel=1)
        return None
    return path


@functools.cache
def _discover(path: Path | None, modified: int) -> Catalog:
    """The catalog for one version of the settings. Its plugins are still waiting to be loaded."""
    settings = _read_settings(path) if path else Settings()
    files = {name: wanted.module for name, wanted in settings.plugins.items() if wanted.module}
    plugins = [plugin for plugin in _packaged() if plugin.name not in files]
    plugins += [Plugin(name, file) for name, file in files.items()]
    if path and (problems := list(settings.unmet(plugins, path.parent))):
        raise SpecError(str(path), problems)
    installed = {plugin.name for plugin in plugins}
    for name in sorted(settings.plugins.keys() - installed):  # It is disabled, or else misspelt.
        plugins.append(Plugin(name, None))
        bare = name.lower().removeprefix("lmloom-")
        for near in difflib.get_close_matches(bare, installed, n=1, cutoff=0.8):
            warnings.warn(f'{path}: there is no "{name}". Did you mean "{near}"?', stacklevel=1)
    for plugin in plugins:
        if plugin.name in settings.plugins and not settings.plugins[plugin.name].enabled:
            plugin.state = "disabled"
    plugins.sort(key=lambda plugin: (plugin.name, plugin.distribution or ""))
    return Catalog(plugins, settings.prefer)


def _packaged() -> list[Plugin]:
    """List the installed plugins. One that is both in the bundle and on its own is found once."""
    found: dict[tuple[str, str], Plugin] = {}
    for point in importlib.metadata.entry_points(group="lmloom"):
        plugin = Plugin(point.name, point)
        pair = [found.get((point.name, point.value), plugin), plugin]
        kept, other = sorted(pair, key=lambda twin: twin.distribution or "")
        found[point.name, point.value] = kept
        if kept.version != other.version:
            kept.error = (
                f"{kept.distribution} {kept.version} and {other.distribution} {other.version} have "
                "the same files. Uninstall both, and install one again."
            )
    return list(found.values())


def _register(plugin: Plugin) -> list[Entry]:
    """Load a plugin's entries. It gets a manager to itself, as an error aborts a shared call."""
    manager = pluggy.PluginManager("lmloom")
    manager.add_hookspecs(Hooks)
    entries: list[Entry] = []
    plugin.state = "loading"
    try:
        if plugin.error:
            raise LmloomError(plugin.error)
        with contextlib.redirect_stdout(sys.stderr):  # What it prints must not get into JSON.
            assert plugin.origin  # One that is nowhere is disabled, or an error in the settings.
            if isinstance(plugin.origin, Path):
                module = _import_file(plugin.package, plugin.origin)
            else:
                module = plugin.origin.load()
            if getattr(getattr(module, "__spec__", None), "_initializing", False):
                plugin.state = "waiting"  # It is the one that asks, and has not come to its hook.
                return []
            manager.register(module, plugin.name)
            manager.check_pending()
            if not manager.hook.lmloom_register.get_hookimpls():
                raise LmloomError("it has no function lmloom_register under @lmloom.hookimpl")
            manager.hook.lmloom_register(registry=Registry(plugin, entries))
    except (Exception, SystemExit) as error:
        plugin.state, plugin.traceback = "failed", traceback.format_exc()
        plugin.error = f"{type(error).__name__}: {error}"
        advice = "`lmloom plugin list --traceback` shows where"
        warnings.warn(
            f'plugin "{plugin.name}" is left out ({advice}): {plugin.error}', stacklevel=1
        )
        return []
    except KeyboardInterrupt:
        plugin.state = "waiting"
        raise
    plugin.state = "loaded"
    return entries


@functools.cache
def _import_file(name: str, path: Path) -> ModuleType:
    """Import a file once in a process, like any module, so that its classes stay the same."""
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# registry.toml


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
    prefer: dict[str, str] = attrs.Factory(dict)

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


def _read_settings(path: Path) -> Settings:
    layer = Layer.read(path)
    table = dict(layer.table)
    if isinstance(prefer := table.get("prefer"), dict):
        table["prefer"] = dict(_dotted(prefer))
    reader = TableReader(Origins([layer]))
    settings: Settings = reader.read(Settings, table)
    reader.refuse()
    return settings


def _dotted(table: dict[str, object]) -> Iterator[tuple[str, object]]:
    """Flatten a table, since TOML takes "encoder.lstm" without quotes for a table in a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{rest}", leaf) for rest, leaf in _dotted(value))
        else:
            yield key, value
