"""The tokenizer that each of transformers' classes builds round a vocabulary.

Such a class takes little more than the vocabulary from tokenizer.json. The other steps come from
the class itself and from tokenizer_config.json.
"""

import base64
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Json = Mapping[str, Any]

QWEN_WORDS = "|".join(
    (
        r"(?i:'(?:[stmd]|re|ve|ll))",
        r"[^\p{L}\p{N}\r\n]?\p{L}+",
        r"\p{N}",
        r" ?[^\p{L}\p{N}\s]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
)
_UNSPACING = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


class Recipe(NamedTuple):
    """`build` takes the content of tokenizer.json and the settings, which `defaults` complete.

    `frame` has the templates of a text and of a pair, if the class has its own.
    """

    model: str
    build: Callable[[Json, Json], Tokenizer]
    defaults: Json
    frame: tuple[str, str] | None = None


def steps_of(step: Json | None) -> list[Json]:
    """A normalizer or a pre-tokenizer as a flat list."""
    if step and step["type"] == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or []
        return [leaf for child in inner for leaf in steps_of(child)]
    return [step] if step else []


def content(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def _merged(file: Json, **options: Any) -> Tokenizer:
    merges = [(left, right) for left, right in file["model"]["merges"]]
    return Tokenizer(models.BPE(file["model"]["vocab"], merges, **options))


def _byte_level(file: Json, settings: Json) -> Tokenizer:
    """A rule for digits stays. transformers loses it, though SmolLM2 was trained with one."""
    engine = _merged(file, continuing_subword_prefix="", end_of_word_suffix="")
    words = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    rules = (step for step in steps_of(file["pre_tokenizer"]) if step["type"] == "Digits")
    digits = [pre_tokenizers.Digits(rule["individual_digits"]) for rule in rules]
    engine.pre_tokenizer = pre_tokenizers.Sequence([*digits, words]) if digits else words
    engine.decoder = decoders.ByteLevel()
    return engine


def _neox(file: Json, settings: Json) -> Tokenizer:
    engine = _byte_level(file, settings)
    engine.normalizer = normalizers.NFC()
    return engine


def _qwen(file: Json, settings: Json) -> Tokenizer:
    engine, words = _neox(file, settings), pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
    letters = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")), use_regex=False)
    engine.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    return engine


def _word_pieces(file: Json, settings: Json) -> Tokenizer:
    unknown = content(settings["unk_token"] or "[UNK]")
    engine = Tokenizer(models.WordPiece(file["model"]["vocab"], unk_token=unknown))
    engine.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return engine


def _sentence_pieces(file: Json, settings: Json) -> Tokenizer:
    """transformers drops a byte that has no token, so the unknown token stays only if all have."""
    whole = all(f"<0x{byte:02X}>" in file["model"]["vocab"] for byte in range(256))
    unknown = file["model"]["unk_token"] if whole else None
    engine = _merged(file, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    spaced = settings.get("add_prefix_space") is not False
    scheme = "never" if not spaced else "always" if settings.get("legacy") else "first"
    engine.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [*_UNSPACING, decoders.Strip(" ", 1)] if spaced else _UNSPACING
    engine.decoder = decoders.Sequence(steps)
    return engine


def _code_pieces(file: Json, settings: Json) -> Tokenizer:
    return _sentence_pieces(file, {**settings, "legacy": False})


def _gemma_pieces(file: Json, settings: Json) -> Tokenizer:
    unknown = content(settings["unk_token"] or "<unk>")
    engine = _merged(file, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    engine.normalizer = normalizers.Replace(" ", "▁")
    engine.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    engine.decoder = decoders.Sequence(_UNSPACING)
    return engine


def _unigrams(file: Json, settings: Json) -> Tokenizer:
    scored = [(piece, score) for piece, score in file["model"]["vocab"]]
    engine = Tokenizer(models.Unigram(scored, 3, False))
    for step in steps_of(file["normalizer"]):
        if step["type"] == "Precompiled":
            table = base64.b64decode(step["precompiled_charsmap"])
            engine.normalizer = normalizers.Precompiled(table)
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    engine.pre_tokenizer = pre_tokenizers.Sequence(steps)
    engine.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return engine


def _tokens(**roles: str) -> dict[str, Any]:
    return {f"{role}_token": token for role, token in roles.items()}


_END = _tokens(bos="<|endoftext|>", eos="<|endoftext|>", unk="<|endoftext|>")
_LLAMA = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA = _LLAMA | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_GEMMA = _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")

DISTILBERT = Recipe("WordPiece", _word_pieces, _BERT, ("cls $A sep", "cls $A sep $B:1 sep:1"))
BERT = DISTILBERT._replace(defaults=_BERT | {"model_input_names": ["token_type_ids"]})
ROBERTA = Recipe("BPE", _byte_level, _ROBERTA, ("cls $A sep", "cls $A sep sep $B:0 sep"))
GPT2 = Recipe("BPE", _byte_level, _END)
LLAMA = Recipe("BPE", _sentence_pieces, _LLAMA)

RECIPES: Mapping[str, Recipe | None] = {
    **dict.fromkeys(("PreTrainedTokenizer", "TokenizersBackend", "BloomTokenizer"), None),
    **{f"{name}Tokenizer": BERT for name in ("Bert", "Electra", "MobileBert", "SqueezeBert")},
    **{f"{name}Tokenizer": ROBERTA for name in ("Roberta", "Bart", "Longformer")},
    "DistilBertTokenizer": DISTILBERT,
    "GPT2Tokenizer": GPT2,
    "GPTNeoXTokenizer": Recipe("BPE", _neox, _END, ("$A", "$A $B:1")),
    "Qwen2Tokenizer": Recipe("BPE", _qwen, _END | {"bos_token": None}),
    "GemmaTokenizer": Recipe("BPE", _gemma_pieces, _GEMMA),
    "LlamaTokenizer": LLAMA,
    "CodeLlamaTokenizer": Recipe("BPE", _code_pieces, _LLAMA, ("bos $A", "bos $A bos:1 $B:1")),
    "XLMRobertaTokenizer": Recipe(
        "Unigram", _unigrams, _ROBERTA, ("bos $A eos", "bos $A eos eos $B:0 eos")
    ),
}
"""By the name of the class, without "Fast". None takes tokenizer.json as it is."""
