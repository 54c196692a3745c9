"""Tokenizers for lmloom: byte-level BPE, bytes, characters and words."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add("tokenizer", "bpe", "lmloom_tokenizers.bpe:BPE", "Byte-level byte-pair encoding")
    registry.add("tokenizer", "byte", "lmloom_tokenizers.byte:Byte", "One token for each byte")
    registry.add("tokenizer", "char", "lmloom_tokenizers.char:Char", "One token for each character")
    registry.add(
        "tokenizer", "word", "lmloom_tokenizers.word:Word", "One token for each common word"
    )
