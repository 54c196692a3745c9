"""Loads plugins one by one, so that a broken plugin costs only its own parts."""

import functools
import importlib.metadata
import importlib.util
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import pluggy
from packaging.specifiers import SpecifierSet

from lmloom._errors import SpecError
from lmloom._interfaces.files import is_run_folder
from lmloom._registry.catalog import Catalog, Entry, Plugin, Registry
from lmloom._registry.settings import PluginSettings, Settings, read_settings

hookimpl = pluggy.HookimplMarker("lmloom")
hookspec = pluggy.HookspecMarker("lmloom")


class Hooks:
    @hookspec
    def lmloom_register(self, registry: Registry) -> None:
        """Offer parts with `registry.add`."""


def catalog() -> Catalog:
    """The installed parts, under the settings in $LMLOOM_REGISTRY or in ./registry.toml."""
    named = os.environ.get("LMLOOM_REGISTRY")
    path = Path(named or "registry.toml").absolute()
    if not named and path.exists() and is_run_folder(path.parent):
        # Settings can name code to run, and a run folder may have come from anyone.
        warnings.warn("registry.toml is ignored, because this is a run folder", stacklevel=1)
        return _discover(None)
    return _discover(path if named or path.exists() else None)


@functools.cache
def _discover(path: Path | None) -> Catalog:
    settings = read_settings(path) if path else Settings()
    loaders = dict(_candidates(settings))
    if path and (problems := list(_unmet(settings, list(loaders), path.parent))):
        raise SpecError(str(path), problems)
    entries = [entry for plugin, load in loaders.items() for entry in _register(plugin, load)]
    return Catalog(entries, settings.prefer)


def _candidates(settings: Settings) -> Iterator[tuple[Plugin, Callable[[], object]]]:
    """Each enabled plugin, with a function that imports it."""
    for point in sorted(importlib.metadata.entry_points(group="lmloom"), key=lambda p: p.name):
        wanted = settings.plugins.get(point.name, PluginSettings())
        if point.dist and wanted.enabled and not wanted.module:
            yield Plugin(point.name, point.dist.name, point.dist.version), point.load
    for name, wanted in settings.plugins.items():
        if wanted.enabled and wanted.module:
            yield Plugin(name), functools.partial(_import_file, name, wanted.module)


def _unmet(settings: Settings, plugins: list[Plugin], folder: Path) -> Iterator[str]:
    versions = {plugin.name: plugin.version or "0" for plugin in plugins}
    for name, wanted in settings.plugins.items():
        if not wanted.enabled:
            continue
        source = wanted.source or f"lmloom-{name}{wanted.version}"
        source = str(folder / source) if (folder / source).exists() else source
        install = f"Run: pip install {shlex.quote(source)}"
        if wanted.module:
            if not wanted.module.is_file():
                yield f"plugins.{name}.module: no file found at {wanted.module}"
        elif name not in versions:
            yield f"plugins.{name}: not installed. {install}"
        elif not SpecifierSet(wanted.version).contains(versions[name], prereleases=True):
            yield f"plugins.{name}: {versions[name]} is installed, not {wanted.version}. {install}"


def _import_file(name: str, path: Path) -> object:
    spec = importlib.util.spec_from_file_location(f"lmloom_file_{name}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _register(plugin: Plugin, load: Callable[[], object]) -> list[Entry]:
    """A plugin's entries. It has a manager to itself: one raising hook aborts a shared call."""
    manager = pluggy.PluginManager("lmloom")
    manager.add_hookspecs(Hooks)
    entries: list[Entry] = []
    try:
        manager.register(load(), plugin.name)
        manager.check_pending()
        manager.hook.lmloom_register(registry=Registry(plugin, entries))
    except (Exception, SystemExit) as error:
        warnings.warn(f'plugin "{plugin.name}" is left out: {error!r}', stacklevel=1)
        return []
    return entries
