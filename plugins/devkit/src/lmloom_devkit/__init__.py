"""The laws of lmloom's parts, and scaffolds of new plugins."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("devkit", "laws", "lmloom_devkit.cases:Laws", "Checks the laws of parts")
    registry.add("devkit", "scaffold", "lmloom_devkit.scaffold:Scaffold", "Writes a new plugin")
