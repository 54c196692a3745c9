"""Tokenizers for lmloom: byte-level BPE, bytes, characters and words."""

import lmloom

_PARTS = [
    ("tokenizer", "bpe", "bpe:BPE", "Byte-level byte-pair encoding"),
    ("tokenizer", "byte", "symbols:Byte", "One token for each byte"),
    ("tokenizer", "char", "symbols:Char", "One token for each character"),
    ("tokenizer", "word", "symbols:Word", "One token for each common word"),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(kind, name, f"lmloom_tokenizers.{place}", summary)
