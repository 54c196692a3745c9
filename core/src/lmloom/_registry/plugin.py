"""One plugin: where it comes from, and how loading it went."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
from pathlib import Path
from typing import Literal

import attrs

from lmloom._registry import distributions


@attrs.define(eq=False)
class Plugin:
    """`origin` is the entry point of a distribution, a single file, or None if there is neither."""

    name: str
    origin: importlib.metadata.EntryPoint | Path | None
    state: Literal["waiting", "loading", "loaded", "failed", "disabled"] = "waiting"
    error: str | None = None
    traceback: str | None = None

    distribution: str | None = attrs.field(init=False, default=None)
    version: str | None = attrs.field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        if installed := getattr(self.origin, "dist", None):
            metadata = installed.metadata
            self.distribution, self.version = metadata["Name"], metadata["Version"]

    @functools.cached_property
    def is_ours(self) -> bool:
        """Whether it is released with lmloom, which keeps the runs of earlier versions working."""
        if not self.distribution or self.distribution != f"lmloom-{self.name}":
            return self.distribution == distributions.BUNDLE
        own = importlib.metadata.metadata(self.distribution)
        core = distributions.installed().metadata
        return all(own.get_all(key) == core.get_all(key) for key in ("Author", "Version"))

    @property
    def package(self) -> str:
        """The name under which its code is imported."""
        if isinstance(self.origin, importlib.metadata.EntryPoint):
            return self.origin.module.partition(".")[0]
        return f"lmloom_file_{self.name}"

    @property
    def editable(self) -> bool:
        """Whether its code can change without a new version."""
        if not (installed := getattr(self.origin, "dist", None)):
            return isinstance(self.origin, Path)
        source = json.loads(installed.read_text("direct_url.json") or "{}")
        return bool(source.get("dir_info", {}).get("editable"))

    @functools.cached_property
    def source_hash(self) -> str:
        """Of its Python files, wherever they lie and whatever their line ends.

        It is taken once, as an edit changes nothing in a process that has imported them.
        """
        digest = hashlib.sha256()
        for path in self._sources():
            digest.update(b"\n".join(path.read_bytes().splitlines()) + b"\0")
        return digest.hexdigest()

    def _sources(self) -> list[Path]:
        if not isinstance(self.origin, importlib.metadata.EntryPoint):
            return [self.origin] if self.origin else []
        package = importlib.util.find_spec(self.package)
        assert package  # The plugin has been imported.
        if folders := package.submodule_search_locations:
            return [path for folder in folders for path in sorted(Path(folder).rglob("[!.]*.py"))]
        return [Path(str(package.origin))]
