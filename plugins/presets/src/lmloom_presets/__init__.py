"""Tuned starting points for lmloom specs."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "preset",
        "default",
        "lmloom_presets.default:Default",
        "A good model in about a minute on two cores",
    )
