"""Commands that put lmloom models to work on text: fill."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("command", "fill", "lmloom_scoring.commands:Fill", "Fill the [MASK] in a text")
