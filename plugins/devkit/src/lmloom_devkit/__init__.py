"""The laws of lmloom's parts, scaffolds of new plugins, and the JSON Schema of specs."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("devkit", "laws", "lmloom_devkit.cases:Laws", "Checks the laws of parts")
    registry.add("devkit", "scaffold", "lmloom_devkit.scaffold:Scaffold", "Writes a new plugin")
    registry.add("devkit", "schema", "lmloom_devkit.schema:SchemaWriter", "Writes a JSON Schema")
