"""What a spec takes from its kind of data, and from other models with `from`."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.example import ExampleData
from lmloom._interfaces.model_source import ModelName
from lmloom._interfaces.objective import Objective
from lmloom._loading import load, load_tokenizer
from lmloom._model import Model
from lmloom._spec.layers import combine
from lmloom._spec.resolve import Draft
from lmloom._spec.write import as_table
from lmloom._tables.origins import Layer, Origins

_INHERITED = ("model", "encoder", "head", "projection", "objective", "task", "regularizer")


def with_base(draft: Draft) -> tuple[Draft, Model | None]:
    """The spec over that of the model which `model.from` names, and that model."""
    draft = _with_implied(draft)
    with _named(draft, "model") as name:
        if name is None:
            return with_tokenizer(draft), None
        base = load(name, device="cpu")
        own, theirs = draft.given.get("tokenizer", {}), as_table(base.tokenizer)
        if not (isinstance(own, Mapping) and all(theirs.get(key) == own[key] for key in own)):
            raise LmloomError("its weights fit its own tokenizer only. Leave [tokenizer] out.")
    beneath = Layer("model.from", _bequest(base, draft), role="supplied")
    above = Layer("model.from", {"tokenizer": base.tokenizer})
    return Draft(Origins([beneath, *draft.origins.layers, above], draft.origins.main)), base


def with_tokenizer(draft: Draft) -> Draft:
    """The spec with the fitted tokenizer of the model that `tokenizer.from` names."""
    with _named(draft, "tokenizer") as name:
        if name is None:
            return draft
        if len(draft.given["tokenizer"]) > 1:
            raise LmloomError("expected the name of a model, and no other key beside it")
        borrowed = Layer("tokenizer.from", {"tokenizer": load_tokenizer(name)})
    return Draft(Origins([*draft.origins.layers, borrowed], draft.origins.main))


def _with_implied(draft: Draft) -> Draft:
    """The data may imply the objective, and what that implies comes before the data's."""
    own, implied = draft.origins.layers, []
    for key, interface in (("data", ExampleData), ("objective", Objective)):
        if (cls := draft.class_at(key)) and issubclass(cls, interface):
            head = {"head": {"outputs": cls.outputs}} if key == "data" else {}
            tables = combine([head, cls.implies])
            implied.append(Layer(f"implied by {key}.type", tables, role="supplied"))
            draft = Draft(Origins([*implied, *own], draft.origins.main))
    return draft


def _bequest(base: Model, draft: Draft) -> dict[str, Any]:
    """Its head serves the same outputs only, and its labels yield to those of new data."""
    table = {key: value for key, value in as_table(base.spec).items() if key in _INHERITED}
    table["model"].pop("freeze", None)
    given, theirs = draft.given, base.spec.head.outputs
    if theirs == "none":  # It needs a head to train.
        theirs = table["head"]["outputs"] = "tokens"
    if "data" in given:
        head = given.get("head")
        del table["head"]["labels"]
        if theirs != (head.get("outputs", "tokens") if isinstance(head, Mapping) else "tokens"):
            del table["head"], table["objective"]
        table.pop("task", None)
        objective = draft.class_at("objective")
        prompted = "task" in given or getattr(objective, "answers", 1) is None
        if not (prompted and base.spec.model.end_prompt):
            del table["model"]["end_prompt"]
    return table


@contextlib.contextmanager
def _named(draft: Draft, table: str) -> Iterator[ModelName | None]:
    """The model that a table's `from` names. That key is blamed for an error in the block."""
    section, origins, key = draft.given.get(table), draft.origins, (table, "from")
    name = section.get("from") if isinstance(section, Mapping) else None
    try:
        if not isinstance(name, str | os.PathLike | None):
            raise LmloomError('expected a run folder or "source:name"')
        yield None if name is None else ModelName.parse(name, origins.of(key).folder)
    except SpecError:
        raise
    except LmloomError as error:
        raise SpecError(origins.main.label, [f"{origins.place(key)}: {error}"]) from None
