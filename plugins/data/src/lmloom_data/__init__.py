"""Data readers for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "data", "text", "lmloom_data.text:Text", "Plain text or JSON Lines, gzipped or not"
    )
