"""Finds the plugin that has the laws and the scaffolds."""

import os
from pathlib import Path
from typing import Any

import lmloom


def devkit(name: str) -> Any:
    """Make the plugin's part "laws" or "scaffold"."""
    if not any(part["kind"] == "devkit" for part in lmloom.list_parts()):
        raise lmloom.LmloomError(
            "laws and scaffolds need the plugin lmloom-devkit. Install it, or enable it in "
            "registry.toml."
        )
    return lmloom.get("devkit", name)()


def new_plugin(folder: str | os.PathLike[str], *, kind: str, name: str) -> list[Path]:
    """Write a package with one working part, its tests and a spec, and return its files."""
    return list(devkit("scaffold").write(Path(folder).expanduser(), kind, name))
