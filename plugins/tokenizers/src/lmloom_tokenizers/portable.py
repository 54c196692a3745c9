"""Simple vocabularies in the format of the tokenizers library, which `export` writes."""

from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, pre_tokenizers


def by_character(vocabulary: Sequence[bytes]) -> str:
    """Each character is a symbol, or else is spelled in bytes."""
    engine = tokenizers.Tokenizer(models.BPE(_ids(vocabulary), [], byte_fallback=True))
    engine.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return str(engine.to_str())


def by_word(vocabulary: Sequence[bytes], pattern: str, unknown: str) -> str:
    engine = tokenizers.Tokenizer(models.WordLevel(_ids(vocabulary), unknown))
    engine.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(pattern), "removed", invert=True)
    return str(engine.to_str())


def _ids(vocabulary: Sequence[bytes]) -> dict[str, int]:
    def spelling(symbol: bytes) -> str:
        try:
            return symbol.decode()
        except UnicodeError:
            return "".join(f"<0x{byte:02X}>" for byte in symbol)

    return {spelling(symbol): index for index, symbol in enumerate(vocabulary)}
