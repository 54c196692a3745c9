"""Hatchling's hooks for the bundle, which holds the core and every plugin in this folder."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


def folders(root: Path) -> list[Path]:
    """Return the folder of the core, and then that of each plugin."""
    plugins = sorted(path.parent for path in root.glob("plugins/*/pyproject.toml"))
    return [root / "core", *plugins]


def external(requirements: Iterable[str]) -> list[str]:
    """Return the requirements that the bundle does not hold itself, each once."""
    return sorted({name for name in requirements if not name.startswith("lmloom-")})


class Metadata(MetadataHookInterface):
    """Gathers the entry points, dependencies and extras that the core and the plugins declare."""

    def update(self, metadata: dict[str, Any]) -> None:
        entry_points: dict[str, str] = {}
        dependencies: list[str] = []
        extras: dict[str, list[str]] = {"all": [], "dev": list(self.config["dev"])}
        for folder in folders(Path(self.root)):
            project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]
            entry_points |= project.get("entry-points", {}).get("lmloom", {})
            dependencies += project["dependencies"]
            for name, requirements in project.get("optional-dependencies", {}).items():
                extras.setdefault(name, []).extend(requirements)
                extras["all"] += requirements
        metadata["entry-points"] = {"lmloom": entry_points}
        metadata["dependencies"] = external(dependencies)
        metadata["optional-dependencies"] = {name: external(extras[name]) for name in extras}


class Packages(BuildHookInterface):
    """Fills in the wheel's `packages`, for which hatchling takes no wildcard."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self.build_config.target_config["packages"] = [
            path.parent.relative_to(root).as_posix()
            for folder in folders(root)
            for path in folder.glob("src/*/__init__.py")
        ]
