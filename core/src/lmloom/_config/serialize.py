"""Parts and specs as plain tables, which read back to equal objects."""

import hashlib
import inspect
import json
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import attrs
import tomli_w
from cattrs.preconf.json import make_converter

from lmloom._errors import LmloomError
from lmloom._interfaces.part import Part, inline_of, learned_of, options_of, values_of
from lmloom._interfaces.source import Files, ModelName
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._registry.discovery import catalog
from lmloom._registry.fingerprints import code_hash

_JSON = make_converter()


def as_table(value: Any) -> Any:
    """A spec or a part as a spec file has it, without text in memory or options that are None."""
    if isinstance(value, Files):
        paths = [str(pattern) for pattern in value.patterns]
        return paths[0] if len(paths) == 1 else paths or {"text": []}
    if isinstance(value, Part) or attrs.has(type(value)):
        name = {"type": catalog().name_of(type(value))} if isinstance(value, Part) else {}
        given = {key: option for key, option in values_of(value).items() if option is not None}
        table: dict[str, Any] = name | {key: as_table(option) for key, option in given.items()}
        inner = table.pop(inline_of(type(value)) or "", {})
        return table | {k: v for k, v in inner.items() if k not in options_of(type(value))}
    if isinstance(value, tuple | list):
        return [as_table(item) for item in value]
    return str(value) if isinstance(value, Path | ModelName) else value


def fingerprint(part: Part, without: Container[str] = ()) -> str:
    """Hash a part's options, `without` some of them, and what it has learned, and its code.

    What a part has made can be cached under this.
    """
    entry = catalog().entry_for(type(part))
    table = {key: value for key, value in as_table(part).items() if key not in without}
    facts = table, learned_state(part), entry and entry.plugin.source_hash, code_hash(part)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def as_toml(table: Mapping[str, Any]) -> str:
    try:
        return tomli_w.dumps(table)
    except TypeError as error:
        raise LmloomError(f"an option of this spec cannot be saved: {error}") from None


def json_line(value: Any) -> str:
    """One line that any parser accepts. JSON has no infinity and no NaN, so those become null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite) + "\n"


def refuse_if_unwritable(part: Part) -> None:
    """Refuse to save a part that would come back from its table as something else."""
    cls = type(part)
    fields = attrs.fields(cls) if attrs.has(cls) else ()
    if set(inspect.signature(cls).parameters) - {field.alias for field in fields}:
        raise LmloomError(
            f"the options of {cls.__name__} cannot be saved. Make it an @attrs.frozen class, "
            "with a field for each."
        )
    for key, field in options_of(cls).items():
        if getattr(part, field.name) is None and field.default is not None:
            raise LmloomError(
                f"{cls.__name__}({key}=None) cannot be saved, as TOML has no None. Make None its "
                "default, or use another value."
            )


def learned_state(part: Part) -> dict[str, Any]:
    """What `fit` has learned, ready for JSON."""
    fields = learned_of(type(part))
    return {key: _JSON.unstructure(getattr(part, field.name)) for key, field in fields.items()}


def with_learned_state(tokenizer: Tokenizer, state: Mapping[str, Any]) -> Tokenizer:
    fields = learned_of(type(tokenizer))
    values = {key: _JSON.structure(state[key], field.type or Any) for key, field in fields.items()}
    return attrs.evolve(tokenizer, **values) if values else tokenizer  # type: ignore[misc]
