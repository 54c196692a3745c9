"""A model's tokenizer as the tokenizers library's object, from whichever files it has."""

from typing import Any

import tokenizers
from tokenizers import implementations

import lmloom
from lmloom_huggingface.repository import Repository


def read_engine(repository: Repository, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """`settings` are those of tokenizer_config.json."""
    try:
        if path := repository.find("tokenizer.json"):
            engine = tokenizers.Tokenizer.from_file(str(path))
        elif path := repository.find("vocab.txt"):
            engine = _word_pieces(str(path), settings)
        elif path := repository.find("vocab.json"):
            engine = _byte_pairs(str(path), str(repository.require("merges.txt")), settings)
        else:
            raise repository.lacks("tokenizer.json, vocab.txt or vocab.json")
    except Exception as error:
        if type(error) not in (Exception, TypeError):  # The library has no class of its own.
            raise
        raise lmloom.LmloomError(f"its tokenizer's files are damaged: {error}") from None
    engine.no_padding()
    engine.no_truncation()
    return engine


def _word_pieces(vocabulary: str, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    built = implementations.BertWordPieceTokenizer(
        vocabulary,
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    return tokenizers.Tokenizer.from_str(built.to_str())


def _byte_pairs(vocabulary: str, merges: str, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    built = implementations.ByteLevelBPETokenizer(
        vocabulary, merges, add_prefix_space=settings.get("add_prefix_space", False)
    )
    usual = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")
    built.add_special_tokens([each for each in usual if built.token_to_id(each) is not None])
    return tokenizers.Tokenizer.from_str(built.to_str())
