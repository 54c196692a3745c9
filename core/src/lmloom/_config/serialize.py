"""Parts and specs as plain tables, which read back to equal objects."""

import hashlib
import inspect
from collections.abc import Container, Iterator, Mapping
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


def as_table(value: Any) -> Any:
    """A spec or a part as a spec file has it, without text in memory or options that are None."""
    if isinstance(value, Files):
        paths = [str(pattern) for pattern in value.patterns]
        return {"text": []} if not paths else paths if paths[1:] else paths[0]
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


def without_files(table: Any, splits: Container[str]) -> Any:
    """Take the keys of some splits, which fingerprints stand for, out of `[data]` and any in it."""
    if isinstance(table, list):
        return [without_files(item, splits) for item in table]
    if not isinstance(table, Mapping):
        return table
    files = splits if "type" in table else ()  # Only a part has splits.
    return {key: without_files(value, splits) for key, value in table.items() if key not in files}


def as_toml(table: Mapping[str, Any]) -> str:
    try:
        return tomli_w.dumps(table)
    except TypeError as error:
        raise LmloomError(f"an option of this spec cannot be saved: {error}") from None


def refuse_if_unwritable(part: Part) -> None:
    """A part that would come back from its table as something else must not be saved."""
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


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key at which two tables differ, with both values."""
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif _are_tables(old) and _are_tables(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{key}[{index}]")
    elif old != new:
        yield key, old, new


def _are_tables(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def learned_state(part: Part) -> dict[str, Any]:
    """What `fit` has learned, ready for JSON."""
    converter, fields = make_converter(), learned_of(type(part))
    return {key: converter.unstructure(getattr(part, f.name)) for key, f in fields.items()}


def with_learned_state(tokenizer: Tokenizer, state: Mapping[str, Any]) -> Tokenizer:
    converter, fields = make_converter(), learned_of(type(tokenizer))
    values = {key: converter.structure(state[key], f.type or Any) for key, f in fields.items()}
    return attrs.evolve(tokenizer, **values) if values else tokenizer  # type: ignore[misc]
