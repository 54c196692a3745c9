"""A model's tokenizer as `AutoTokenizer` would build it, from whichever files the model has."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from tokenizers import AddedToken, Encoding, Tokenizer, models, processors

import lmloom
from lmloom_huggingface import vetting
from lmloom_huggingface.configs import family_of
from lmloom_huggingface.family import Family
from lmloom_huggingface.recipes import BERT, GPT2, LLAMA, RECIPES, Json, Recipe, content, steps_of
from lmloom_huggingface.repository import Repository

SETTINGS = "tokenizer_config.json"

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NEVER = ("auto_map", "fast_tokenizer_files", "fix_mistral_regex", "init_inputs", "post_processor")
_SPACING = {"Prepend", "Replace", "Strip"}  # older ways to do what a Metaspace step does
_USUALLY_SPECIAL = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")
_WAY_OUT = (
    f'To use tokenizer.json as it is, set tokenizer_class = "TokenizersBackend" in {SETTINGS}.'
)


FIRST, SECOND = -1, -2  # stand for the texts among the ids of a frame


class Frame(NamedTuple):
    """The ids that a tokenizer puts round one text and round a pair, and the pair's token types."""

    single: list[int]
    pair: list[int]
    segments: list[int]

    @classmethod
    def of(cls, engine: Tokenizer) -> Self:
        probe = Tokenizer(models.WordLevel({"a": 0}, "a"))
        if engine.post_processor:
            probe.post_processor = engine.post_processor

        def ids(encoding: Encoding) -> list[int]:
            texts, marks = iter((FIRST, SECOND)), encoding.special_tokens_mask
            pairs = zip(encoding.ids, marks, strict=True)
            return [number if special else next(texts, SECOND) for number, special in pairs]

        pair = probe.encode("a", "a")
        return cls(ids(probe.encode("a")), ids(pair), pair.type_ids)

    @classmethod
    def ours(cls, bos: int, separator: list[int], end: list[int]) -> Self:
        """How lmloom lays texts out. The first segment ends with the separator's first token."""
        pair = [bos, FIRST, *separator, SECOND, *end]
        return cls([bos, FIRST, *end], pair, [int(place > 2) for place in range(len(pair))])

    @property
    def before(self) -> list[int]:
        return self.single[: self.single.index(FIRST)]

    @property
    def after(self) -> list[int]:
        return self.single[self.single.index(FIRST) + 1 :]

    @property
    def between(self) -> list[int]:
        return self.pair[self.pair.index(FIRST) + 1 : self.pair.index(SECOND)]

    def shown(self, engine: Tokenizer) -> str:
        return " ".join("$A" if i == FIRST else str(engine.id_to_token(i)) for i in self.single)

    def apply(self, engine: Tokenizer) -> None:
        names = {number: f"id{number}" for number in self.pair} | {FIRST: "$A", SECOND: "$B"}
        set_template(
            engine,
            " ".join(names[number] for number in self.single),
            " ".join(f"{names[n]}:{s}" for n, s in zip(self.pair, self.segments, strict=True)),
            {name: number for number, name in names.items() if number >= 0},
        )


class Definition(NamedTuple):
    """The engine, and its settings: the class's defaults under those of the files."""

    engine: Tokenizer
    settings: Json

    def id_of(self, role: str) -> int | None:
        token = self.settings.get(f"{role}_token")
        return self.engine.token_to_id(content(token)) if token else None


def read_definition(repository: Repository, config: Json) -> Definition:
    try:
        return _assembled(repository, config)
    except Exception as error:
        if type(error) not in (Exception, TypeError, KeyError, ValueError, AttributeError):
            raise  # The library has no class of its own, and a setting may have any shape.
        raise lmloom.LmloomError(f"its tokenizer's files are damaged: {error}") from None


def _assembled(repository: Repository, config: Json) -> Definition:
    settings = _settings(repository)
    engine, bare = _stored(repository)
    file = json.loads(engine.to_str())
    family = family_of(config)
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    recipe = _recipe(file, name, family, bare=bare)
    added = _added_tokens(repository, file, settings)
    if family:
        vetting.refuse(SETTINGS, vetting.unknown(settings, vetting.TOKENIZER, _NEVER))
    if recipe:
        settings = {**recipe.defaults, **settings}
        engine, stored = recipe.build(file, settings), engine
        _refuse_lost_steps(file, engine)
        if stored.post_processor:
            engine.post_processor = stored.post_processor
    engine.add_tokens(added)
    usual = [token for token in _USUALLY_SPECIAL if bare and token in file["model"]["vocab"]]
    named = [*_named_tokens(settings), *usual]
    _add_named(engine, named, config.get("vocab_size"))
    definition = Definition(engine, settings)
    if recipe and recipe.frame:
        _set_frame(definition, *recipe.frame)
    elif bare:
        _set_frame(definition, *_requested_frame(settings))
    engine.no_padding()
    engine.no_truncation()
    return definition


def _settings(repository: Repository) -> dict[str, Any]:
    """`added_tokens_decoder` took the place of two older files, which then no longer count."""
    settings = repository.json(SETTINGS)
    if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    if "added_tokens_decoder" not in settings:
        older = repository.json("special_tokens_map.json")
        if isinstance(extra := older.get("extra_special_tokens"), list):
            older["extra_special_tokens"] = [*(settings.get("extra_special_tokens") or ()), *extra]
        settings |= older
    for key in filter(settings.get, _NEVER):
        raise vetting.unimplemented(key, settings[key], SETTINGS)
    return settings


def _stored(repository: Repository) -> tuple[Tokenizer, bool]:
    """What the files hold, and whether that is a bare vocabulary."""
    if path := repository.find("tokenizer.json"):
        return Tokenizer.from_file(str(path)), False
    if path := repository.find("vocab.txt"):
        return Tokenizer(models.WordPiece.from_file(str(path))), True
    if path := repository.find("vocab.json"):
        merges = repository.require("merges.txt")
        return Tokenizer(models.BPE.from_file(str(path), str(merges))), True
    raise repository.lacks("tokenizer.json, vocab.txt or vocab.json")


def _recipe(file: Json, name: str | None, family: Family | None, *, bare: bool) -> Recipe | None:
    kind = file["model"]["type"]
    used = (
        family.tokenizer_class
        if family and (family.overrules_tokenizer_class or not name)
        else name
    )
    recipe = RECIPES.get(str(used).removesuffix("Fast"))
    if used and used.removesuffix("Fast") not in RECIPES and (bare or family):
        raise lmloom.LmloomError(f'its tokenizer_class, "{used}", is not implemented. {_WAY_OUT}')
    if recipe is LLAMA and "ByteLevel" in _kinds_of_step(file, "pre_tokenizer", "decoder"):
        return None  # transformers knows that such a file has named the wrong class.
    if recipe and recipe.model != kind:
        raise lmloom.LmloomError(
            f"its vocabulary is for {kind}, but its tokenizer_class, {used}, "
            f"is for {recipe.model}. {_WAY_OUT}"
        )
    return recipe or ({"WordPiece": BERT, "BPE": GPT2}[kind] if bare else None)


def _kinds_of_step(file: Json, *stages: str) -> set[str]:
    return {step["type"] for stage in stages for step in steps_of(file[stage])}


def _refuse_lost_steps(file: Json, engine: Tokenizer) -> None:
    had, has = (
        _kinds_of_step(steps, "normalizer", "pre_tokenizer")
        for steps in (file, json.loads(engine.to_str()))
    )
    lost = ", ".join(sorted(had - has - _SPACING))
    if lost:
        raise lmloom.LmloomError(
            f"its files disagree: its tokenizer_class leaves out {lost} of tokenizer.json. "
            f"{_WAY_OUT} To do as transformers does, delete that step."
        )


def _token(entry: str | Json, **flags: bool) -> AddedToken:
    given = {} if isinstance(entry, str) else {k: entry[k] for k in _FLAGS if k in entry}
    return AddedToken(content(entry), **given | flags)


def _added_tokens(repository: Repository, file: Json, settings: Json) -> list[AddedToken]:
    """The added tokens in the order of their ids. A new one gets the next free id."""
    entries = settings.get("added_tokens_decoder")
    if entries is None:
        listed = {k: v for k, v in settings.items() if k in (*_ROLES, "extra_special_tokens")}
        special = {*map(content, _named_tokens(listed))}
        entries = {
            number: {"content": text, "special": text in special, "normalized": text not in special}
            for text, number in repository.json("added_tokens.json").items()
        }
        entries |= {entry["id"]: entry for entry in file["added_tokens"]}
    return [_token(entries[number]) for number in sorted(entries, key=int)]


def _named_tokens(settings: Json) -> Iterator[str | Json]:
    """The tokens that have a role, in the order in which transformers gives new ones their ids."""
    own = (key for key in settings if key.endswith("_token") and key not in _ROLES)
    extra = settings.get("extra_special_tokens", settings.get("additional_special_tokens")) or ()
    listed = extra.values() if isinstance(extra, Mapping) else extra
    tokens = (*map(settings.get, (*_ROLES, *own)), *listed)
    return (token for token in tokens if token and isinstance(token, str | Mapping))


def _is_marker(token: str | Json) -> bool:
    """Unlike "[PAD]", a token such as "!" is still text when it is also used for padding."""
    return bool(re.fullmatch(r"▁?[<\[].+[>\]]", content(token)))


def _add_named(engine: Tokenizer, tokens: list[str | Json], size: int | None) -> None:
    """Add the tokens that have a role, but no new one for which the model has no row."""
    added = {token.content for token in engine.get_added_tokens_decoder().values()}
    for token in tokens:
        new = engine.token_to_id(content(token)) is None
        if content(token) not in added and not (new and size and engine.get_vocab_size() >= size):
            flags = {"normalized": False} if isinstance(token, str) else {}
            engine.add_tokens([_token(token, special=new or _is_marker(token), **flags)])
            added.add(content(token))


def _requested_frame(settings: Json) -> tuple[str, str]:
    bos, eos = (
        [role] if settings.get(f"add_{role}_token") and settings.get(f"{role}_token") else []
        for role in ("bos", "eos")
    )
    first, second = [*bos, "$A", *eos], [f"{piece}:1" for piece in (*bos, "$B", *eos)]
    return " ".join(first), " ".join(first + second)


def _set_frame(definition: Definition, single: str, pair: str) -> None:
    ids = {}
    for role in re.findall("[a-z]+", pair):
        number = definition.id_of(role)
        if number is None:
            raise lmloom.LmloomError(f"its tokenizer's {role}_token is not in the vocabulary")
        ids[role] = number
    set_template(definition.engine, single, pair, ids)


def set_template(engine: Tokenizer, single: str, pair: str, ids: Mapping[str, int]) -> None:
    """The templates call tokens by the keys of `ids`, as their spellings may hold anything."""
    tokens = [{"id": k, "ids": [i], "tokens": [engine.id_to_token(i)]} for k, i in ids.items()]
    engine.post_processor = processors.TemplateProcessing(single, pair, tokens)
