"""The options of generation, read into parts: a decoder, its processors and a drafter."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from lmloom._errors import LmloomError, SpecError
from lmloom._inference.decoding import Decoder, Processor
from lmloom._inference.drafts import Drafter
from lmloom._interfaces.network import Network
from lmloom._interfaces.part import options_of
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._registry.catalog import DEFAULT
from lmloom._registry.discovery import catalog
from lmloom._toml import Layer, Origins, TableReader

DraftSource = Drafter | Network | str | os.PathLike[str] | Mapping[str, Any] | None


def decoder_for(model: Network, asked: Decoder | str) -> Decoder | str:
    """The decoder that was asked for, or in place of the default any that the objective names."""
    return model.spec.objective.decoder or asked if asked == DEFAULT else asked


def make_decoder(
    decoder: Decoder | str, options: Mapping[str, Any]
) -> tuple[Decoder, tuple[Processor, ...]]:
    """A decoder by name or as an object, with `options` checked and set, and its processors.

    An option that the decoder lacks may be `processors`, a list of them, or the name of one.
    Its value is then a table of that processor's options, or the value of its main one.
    "NAME.OPTION" sets one of them.
    """
    known = catalog()
    named = known.find("decoder", decoder).load() if isinstance(decoder, str) else decoder
    reader = TableReader(Origins([Layer("", options)]), lambda *name: known.find(*name).load())
    fields = options_of(named if isinstance(named, type) else type(named))
    own: dict[str, Any] = {}
    asked: dict[str, Any] = {}
    for key, value in options.items():
        name, _, option = key.replace("-", "_").partition(".")
        if key not in fields and (cls := _processor_named(name)):
            table = asked.setdefault(name, {"type": cls})
            table |= {option: value} if option else _table(cls, value)
        elif key not in fields and key == "processors":
            asked[key] = value
        else:
            own[key] = value
    processors = []
    for name, value in asked.items():
        if name == "processors":
            processors += reader.read(tuple[Processor, ...], value, (name,))
        else:
            processors.append(reader.read(Processor, value, (name,)))
    made: Decoder = reader.read(Decoder, {**own, "type": named})
    if reader.problems:
        raise SpecError(f"the decoder {getattr(named, '__name__', named)}".lower(), reader.problems)
    return made, tuple(processors)


def _table(cls: type, value: Any) -> Mapping[str, Any]:
    """A processor's options. The main one is the first that is required, or else the first.

    If that takes anything, as a schema does, a table that does not name it is its value.
    """
    fields = options_of(cls)
    main = sorted(fields, key=lambda name: fields[name].default is not attrs.NOTHING)[:1]
    is_table = isinstance(value, Mapping) and all(
        name in value or fields[name].type is not Any for name in main
    )
    return value if is_table else dict.fromkeys(main, value)


def _processor_named(option: str) -> type | None:
    known, name = catalog(), option.replace("_", "-")
    return known.find("processor", name).load() if known.matches("processor", name) else None


def default_processors(tokenizer: Tokenizer, given: Sequence[Processor]) -> tuple[Processor, ...]:
    """The processors that came with a model, except where the caller has given one of the class."""
    options = {}
    for name, value in tokenizer.generation_defaults.items():
        if not (cls := _processor_named(name)):
            raise LmloomError(
                f"this model is meant to generate with {name}, which no processor implements. "
                "To generate without its settings, use --set model_defaults=false."
            )
        if not any(isinstance(processor, cls) for processor in given):
            options[name] = value
    return make_decoder(DEFAULT, options)[1] if options else ()


def make_drafter(draft: DraftSource) -> Drafter | None:
    """A drafter by its name or its table, or as it is. A model, or its name, gets the default."""
    if draft is None or isinstance(draft, Drafter):
        return draft
    known = catalog()
    is_name = isinstance(draft, str) and bool(known.matches(Drafter.kind, draft))
    if not is_name and isinstance(draft, Network | str | os.PathLike):
        draft = {"type": DEFAULT, "model": draft}
    reader = TableReader(Origins([Layer("", {})]), lambda *name: known.find(*name).load())
    made: Drafter = reader.read(Drafter, draft, ("draft",))
    if reader.problems:
        raise SpecError("the drafter", reader.problems)
    return made
