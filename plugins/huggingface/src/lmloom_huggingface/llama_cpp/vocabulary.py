"""A tokenizer as GGUF's keys. The file has no rules, only the name of some that llama.cpp knows."""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

import lmloom
from lmloom_huggingface.portable import PortableTokenizer
from lmloom_huggingface.recipes import QWEN_WORDS, Json, steps_of
from lmloom_huggingface.tokenizer import TO_BYTES

_NORMAL, _UNKNOWN, _CONTROL, _ADDED, _UNUSED, _BYTE = range(1, 7)
_BYTES = [bytes([byte]) for byte in range(256)]
_NO_MERGES = ["no no"]  # llama.cpp needs one, and this can never apply.

# Patterns spell the English contractions in several ways, which all mean the same.
_CONTRACTIONS = (
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|",
    "'(?:[sStTmMdD]|[rR][eE]|[vV][eE]|[lL][lL])|",
)
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {  # By the steps that cut the text, and whether a word in the vocabulary is taken whole.
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS % r"\p{N}",), False): "qwen2",
    ((QWEN_WORDS,), False): "qwen2",
    ((_WORDS % r"\p{N}{1,3}",), False): "dbrx",
    ((_WORDS % r"\p{N}{1,3}",), True): "llama-bpe",
}


def vocabulary(tokenizer: lmloom.Tokenizer, portable: PortableTokenizer) -> dict[str, Any]:
    """Raises unless llama.cpp will give the same ids."""
    file, engine = json.loads(portable.engine.to_str()), portable.engine
    added = engine.get_added_tokens_decoder()
    tokens = [engine.id_to_token(i) for i in range(portable.size)]
    types = [
        _UNUSED
        if token is None
        else _NORMAL
        if i not in added
        else _CONTROL
        if added[i].special
        else _ADDED
        for i, token in enumerate(tokens)
    ]
    keys: dict[str, Any] = {"token_type": types}
    keys["tokens"] = [token or f"[PAD{i}]" for i, token in enumerate(tokens)]
    if file["model"]["type"] != "BPE":
        own = None
    elif [*tokenizer.vocabulary] == _BYTES and not file["model"]["merges"]:
        own = _bytes(keys["tokens"])
    else:
        own = _merges(file) or _pieces(file, keys)
    if not own:
        name = lmloom.as_table(tokenizer)["type"]
        cure = "tokenizer." if name == "bpe" else 'the tokenizer "bpe" and '
        raise lmloom.LmloomError(
            f'cannot export as GGUF: llama.cpp cannot split text as the tokenizer "{name}" does, '
            f'and would give other ids. Train with {cure}split = "llama3".'
        )
    keys |= own
    # A chat template writes any BOS itself.
    keys["add_bos_token"] = tokenizer.adds_bos or not portable.chat_template
    keys |= {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
    keys |= zip(("eot_token_id", "eom_token_id"), tokenizer.stop_ids, strict=False)
    template = {"tokenizer.chat_template": portable.chat_template} if portable.chat_template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def _bytes(tokens: list[Any]) -> dict[str, Any]:
    """As a byte-level BPE that merges nothing."""
    letters = {byte: letter for letter, byte in TO_BYTES.items()}
    spelled = [chr(letters.get(byte, byte)) for byte in range(256)]
    return {"model": "gpt2", "pre": "gpt-2", "tokens": spelled + tokens[256:], "merges": _NO_MERGES}


def _merges(file: Json) -> dict[str, Any] | None:
    """Of a byte-level BPE, as GPT-2 has."""
    steps, model = steps_of(file["pre_tokenizer"]), file["model"]
    normalizers = {step["type"] for step in steps_of(file["normalizer"])}
    name = _SPLITS.get((tuple(_cuts(steps)), bool(model.get("ignore_merges"))))
    if not name or steps[-1]["type"] != "ByteLevel" or normalizers - {"NFC"}:
        return None
    if normalizers:
        _warn("text that is not in Unicode's normal form C")
    return {"model": "gpt2", "pre": name, "merges": [*map(" ".join, model["merges"])] or _NO_MERGES}


def _cuts(steps: list[Json]) -> Iterator[str]:
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": words}:
                yield from ["gpt-2"] * words
            case {"type": "Digits", "individual_digits": True}:
                yield "digits"
            case {"pattern": {"Regex": pattern}, "behavior": kind, "invert": inverted} if kind == (
                "Removed" if inverted else "Isolated"
            ):
                yield min(map(pattern.removeprefix, _CONTRACTIONS), key=len)
            case _:
                yield "unknown"


def _pieces(file: Json, keys: dict[str, Any]) -> dict[str, Any] | None:
    """Of SentencePiece's BPE, which joins any two pieces that make one, the best-scored first."""
    model, steps = file["model"], steps_of(file["normalizer"]) + steps_of(file["pre_tokenizer"])
    if not model["byte_fallback"] or (spaced := _starts_with_a_space(steps)) is None:
        return None
    tokens, types = keys["tokens"], keys["token_type"]
    for i, token in enumerate(tokens):
        types[i] = _BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else types[i]
        types[i] = _UNKNOWN if token == model["unk_token"] else types[i]
    pieces = {token for token, kind in zip(tokens, types, strict=True) if kind == _NORMAL}
    merges = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
    halves = ((piece[:i], piece[i:]) for piece in pieces for i in range(1, len(piece)))
    if types.count(_BYTE) < 256 or any(pieces >= {*pair} and pair not in merges for pair in halves):
        return None
    if spaced and steps[-1]["type"] == "Metaspace":
        _warn("a text that starts with a space")
    ranks = {left + right: rank for (left, right), rank in reversed(merges.items())}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": spaced}


def _starts_with_a_space(steps: list[Json]) -> bool | None:
    """None unless all that the steps do is to mark the spaces."""
    match steps:
        case [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            return bool(scheme != "never")
        case [{"prepend": "▁"}, {"pattern": {"String": " "}, "content": "▁"}]:
            return True
        case [{"pattern": {"String": " "}, "content": "▁"}, *rest]:
            return False if all(step.get("pattern") == {"String": " "} for step in rest) else None
    return None


def _warn(text: str) -> None:
    warnings.warn(f"llama.cpp may give other ids than this tokenizer to {text}", stacklevel=1)
