"""Loads plugins one by one, so that a broken plugin costs only its own parts."""

import contextlib
import difflib
import functools
import importlib.metadata
import importlib.util
import os
import sys
import threading
import traceback
import warnings
from pathlib import Path
from types import ModuleType

import pluggy

from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.source import is_run_folder
from lmloom._registry.catalog import Catalog, Entry, Registry
from lmloom._registry.plugin import Plugin
from lmloom._registry.settings import Settings, read_settings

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
        settings, offers = _discover(path, modified)
        for plugin in offers:
            if plugin.state == "waiting":
                offers[plugin] = _register(plugin)
    entries = (entry for offer in offers.values() for entry in offer)
    return Catalog(list(offers), entries, settings.preferences)


def _settings_file() -> Path | None:
    if named := os.environ.get("LMLOOM_REGISTRY"):
        return Path(named).absolute()
    if not (path := Path("registry.toml").absolute()).exists():
        return None
    if is_run_folder(path.parent):  # Settings can name code, and a run may come from anyone.
        warnings.warn("registry.toml is ignored, because this is a run folder", stacklevel=1)
        return None
    return path


@functools.cache
def _discover(path: Path | None, modified: int) -> tuple[Settings, dict[Plugin, list[Entry]]]:
    """The settings, and room for each plugin's entries. Nothing is imported yet."""
    settings = read_settings(path) if path else Settings()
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
    return settings, {p: [] for p in sorted(plugins, key=lambda p: (p.name, p.distribution or ""))}


def _packaged() -> list[Plugin]:
    """A plugin that is installed both in the bundle and on its own is one module, found once."""
    found: dict[tuple[str, str], Plugin] = {}
    for point in importlib.metadata.entry_points(group="lmloom"):
        plugin = Plugin(point.name, point)
        pair = [found.get((point.name, point.value), plugin), plugin]
        kept, other = sorted(pair, key=lambda each: each.distribution or "")
        found[point.name, point.value] = kept
        if kept.version != other.version:
            kept.error = (
                f"{kept.distribution} {kept.version} and {other.distribution} {other.version} have "
                "the same files. Uninstall both, and install one again."
            )
    return list(found.values())


def _register(plugin: Plugin) -> list[Entry]:
    """A plugin's entries. It has a manager to itself: one raising hook aborts a shared call."""
    manager = pluggy.PluginManager("lmloom")
    manager.add_hookspecs(Hooks)
    entries: list[Entry] = []
    plugin.state = "loading"
    try:
        if plugin.error:
            raise LmloomError(plugin.error)
        with contextlib.redirect_stdout(sys.stderr):  # What it prints must not get into JSON.
            module = _import(plugin)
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


def _import(plugin: Plugin) -> object:
    assert plugin.origin  # One that is nowhere is either disabled or an error in the settings.
    if isinstance(plugin.origin, Path):
        return _import_file(plugin.package, plugin.origin)
    return plugin.origin.load()


@functools.cache
def _import_file(name: str, path: Path) -> ModuleType:
    """Once in a process, like any import, so that its classes stay the same ones."""
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
