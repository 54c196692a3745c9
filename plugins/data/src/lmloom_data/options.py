"""What several readers share: options, and the leaving out of READMEs."""

from collections.abc import Sequence
from typing import Any

import attrs

import lmloom


def _known(instance: object, field: object, name: str) -> None:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f'there is no text encoding named "{name}"') from None


def encoding_option() -> Any:
    text = "The files' encoding, by Python's name for it."
    return attrs.field(default="utf-8-sig", validator=_known, metadata={"help": text})


def ignore_option() -> Any:
    return lmloom.option((), 'Fields to go without, of a record or a message, such as "tools".')


def strict_option() -> Any:
    return lmloom.option(
        True, "If false, contexts, weights and labels go unread, and a template may drop text."
    )


def without_readmes(sources: Sequence[lmloom.Source], *, strict: bool) -> Sequence[lmloom.Source]:
    """Leave out a README or a licence, which holds no examples, unless it is given alone."""
    return [source for source in sources if not (strict and source.is_readme)] or sources
