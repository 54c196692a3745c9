"""The option that every reader has."""

from typing import Any

import attrs


def _known(instance: object, field: object, name: str) -> None:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f'there is no text encoding named "{name}"') from None


def encoding_option() -> Any:
    text = "The files' encoding, by Python's name for it."
    return attrs.field(default="utf-8-sig", validator=_known, metadata={"help": text})
