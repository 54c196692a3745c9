"""A tokenizer as GGUF's keys. The file has no rules, only the name of some that llama.cpp knows."""

import json
import re
from collections.abc import Iterator
from typing import Any

import lmloom
from lmloom_huggingface.portable import PortableTokenizer
from lmloom_huggingface.recipes import QWEN_WORDS, Json, steps_of
from lmloom_huggingface.tokenizer import TO_BYTES

_NORMAL, _UNKNOWN, _CONTROL, _ADDED, _UNUSED, _BYTE = range(1, 7)
_BYTES = [bytes([byte]) for byte in range(256)]
_NO_MERGES = ["no no"]  # llama.cpp needs one, and this can never apply.

# llama.cpp ends a text at any token that is spelled so. Other ends need one of two keys.
_KNOWN_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)
_PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")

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
    """Raises unless llama.cpp splits text alike. `differences` has the cases where it does not."""
    file, engine = json.loads(portable.engine.to_str()), portable.engine
    added = engine.get_added_tokens_decoder()
    tokens = [engine.id_to_token(i) for i in range(portable.size)]
    types = [_UNUSED if token is None else _NORMAL for token in tokens]
    for i, token in added.items():
        if i < portable.size:
            types[i] = _CONTROL if token.special else _ADDED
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
    keys["add_bos_token"] = portable.adds_bos
    bos = tokenizer.bos if portable.adds_bos else portable.id_of("bos", tokenizer.bos)
    keys |= {"bos_token_id": bos, "eos_token_id": portable.id_of("eos", tokenizer.eos)}
    for role, key in (("pad", "padding_token_id"), ("unk", "unknown_token_id")):
        if role in portable.tokens:
            keys[key] = portable.id_of(role, 0)
    others = _unknown_ends(portable)
    slots = ["eot", "eom"] if portable.ending in others else ["eom", "eot"]
    keys |= zip((f"{slot}_token_id" for slot in slots), others, strict=False)
    template = {"tokenizer.chat_template": portable.chat_template} if portable.chat_template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def differences(portable: PortableTokenizer) -> Iterator[str]:
    """What llama.cpp would do otherwise, with a tokenizer that `vocabulary` accepts."""
    file = json.loads(portable.engine.to_str())
    if any(step["type"] == "NFC" for step in steps_of(file["normalizer"])):
        yield "give other ids to text that is not in Unicode's normal form C"
    for step in steps_of(file["pre_tokenizer"]):
        if step["type"] == "Metaspace" and step["prepend_scheme"] != "never":
            also = ", or that follows a special token" if step["prepend_scheme"] == "first" else ""
            yield f"give other ids to a text that starts with a space{also}"
    stripping = [token for token in _stripping(portable) if token in portable.chat_template]
    if stripping and not _strips_as_phi3(portable):
        yield f"keep the white space after {stripping[0]}"
    for symbol in _unknown_ends(portable)[2:]:
        yield f"not stop at {portable.engine.id_to_token(symbol)}"


def model_name(stem: str, portable: PortableTokenizer) -> str:
    """llama.cpp strips white space after special tokens if, and only if, the name says Phi-3."""
    name = re.sub(r"(?i)(phi)-?3", r"\1 3", stem)
    return f"{name} (phi3)" if _strips_as_phi3(portable) else name


def _stripping(portable: PortableTokenizer) -> list[str]:
    added = portable.engine.get_added_tokens_decoder().values()
    return [token.content for token in added if token.rstrip]


def _strips_as_phi3(portable: PortableTokenizer) -> bool:
    """Under that name, llama.cpp fails unless the vocabulary has certain tokens."""
    return bool(_stripping(portable)) and None not in map(portable.engine.token_to_id, _PHI3_TOKENS)


def _unknown_ends(portable: PortableTokenizer) -> list[int]:
    """The ends at which llama.cpp would go on unless told. The end of a turn comes first."""
    eos = portable.id_of("eos", portable.stops[0])
    ends = dict.fromkeys((portable.ending, *portable.stops))
    return [i for i in ends if i != eos and portable.engine.id_to_token(i) not in _KNOWN_ENDS]


def _bytes(tokens: list[Any]) -> dict[str, Any]:
    """The keys of the byte tokenizer, as a byte-level BPE that merges nothing."""
    letters = {byte: letter for letter, byte in TO_BYTES.items()}
    spelled = [chr(letters.get(byte, byte)) for byte in range(256)]
    return {"model": "gpt2", "pre": "gpt-2", "tokens": spelled + tokens[256:], "merges": _NO_MERGES}


def _merges(file: Json) -> dict[str, Any] | None:
    """The keys of a byte-level BPE, as GPT-2 has."""
    steps, model = steps_of(file["pre_tokenizer"]), file["model"]
    normalizers = {step["type"] for step in steps_of(file["normalizer"])}
    name = _SPLITS.get((tuple(_cuts(steps)), bool(model.get("ignore_merges"))))
    if not name or steps[-1]["type"] != "ByteLevel" or normalizers - {"NFC"}:
        return None
    return {"model": "gpt2", "pre": name, "merges": [*map(" ".join, model["merges"])] or _NO_MERGES}


def _cuts(steps: list[Json]) -> Iterator[str]:
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": words}:
                if words:
                    yield "gpt-2"
            case {"type": "Digits", "individual_digits": True}:
                yield "digits"
            case {"pattern": {"Regex": pattern}, "behavior": kind, "invert": inverted} if kind == (
                "Removed" if inverted else "Isolated"
            ):
                yield min(map(pattern.removeprefix, _CONTRACTIONS), key=len)
            case _:
                yield "unknown"


def _pieces(file: Json, keys: dict[str, Any]) -> dict[str, Any] | None:
    """The keys of SentencePiece's BPE, which joins two pieces that make one, best-scored first."""
    model, steps = file["model"], steps_of(file["normalizer"]) + steps_of(file["pre_tokenizer"])
    spaced = _starts_with_a_space(steps)
    if not model["byte_fallback"] or spaced is None:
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
    ranks = {left + right: rank for (left, right), rank in reversed(merges.items())}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    # llama.cpp finds and prints an added token as it is spelled, so it needs real spaces.
    tokens[:] = [
        t.replace("▁", " ") if k == _ADDED else t for t, k in zip(tokens, types, strict=True)
    ]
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
