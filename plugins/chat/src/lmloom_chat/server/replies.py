"""A text's updates as the choices of OpenAI's replies, whole or in chunks."""

import codecs
from collections.abc import Sequence
from typing import Any

import lmloom
from lmloom_chat.server.batching import Token

Json = dict[str, Any]


class Choice:
    """`add` gives the chunk for an update. `whole` is the same for all of them together."""

    def __init__(self, index: int, tokenizer: lmloom.Tokenizer, *, logprobs: bool) -> None:
        self._index, self._tokenizer, self._logprobs = index, tokenizer, logprobs
        self._names = {symbol: name for name, symbol in tokenizer.special_ids.items()}
        self._texts: list[str] = []
        self._entries: list[Json] = []
        self._finish: str | None = None

    def add(self, text: str, tokens: Sequence[Token], finish: str | None) -> Json | None:
        entries = [self._entry(token) for token in tokens if self._logprobs]
        self._entries += entries
        if not (text or entries or finish):
            return None
        self._texts.append(text)
        self._finish = finish
        return self._choice(text, entries, whole=False)

    def whole(self) -> Json:
        return self._choice("".join(self._texts), self._entries, whole=True)

    def _choice(self, text: str, entries: list[Json], *, whole: bool) -> Json:
        logprobs = self._listed(entries) if self._logprobs else None
        common = {"index": self._index, "logprobs": logprobs, "finish_reason": self._finish}
        return common | self._content(text, whole=whole)

    def _name(self, symbol: int) -> str:
        return self._names.get(symbol) or self._tokenizer.spelling(symbol)

    def _bytes(self, symbol: int) -> bytes:
        return b"" if symbol in self._names else self._tokenizer.vocabulary[symbol]

    def _entry(self, token: Token) -> Json:
        raise NotImplementedError

    def _listed(self, entries: list[Json]) -> Json:
        raise NotImplementedError

    def _content(self, text: str, *, whole: bool) -> Json:
        raise NotImplementedError


class TextChoice(Choice):
    """A choice of a completion. Its offsets count the characters of the prompt too."""

    def __init__(
        self, index: int, tokenizer: lmloom.Tokenizer, *, logprobs: bool, offset: int
    ) -> None:
        super().__init__(index, tokenizer, logprobs=logprobs)
        self._offset, self._characters = offset, codecs.getincrementaldecoder("utf-8")("replace")

    def _entry(self, token: Token) -> Json:
        offset, (symbol, log_prob, top) = self._offset, token
        self._offset += len(self._characters.decode(self._bytes(symbol)))
        listed = {self._name(i): value for i, value in [*top, (symbol, log_prob)]}
        return {
            "tokens": self._name(symbol),
            "token_logprobs": log_prob,
            "top_logprobs": None if log_prob is None else listed,
            "text_offset": offset,
        }

    def _listed(self, entries: list[Json]) -> Json:
        keys = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {key: [entry[key] for entry in entries] for key in keys}

    def _content(self, text: str, *, whole: bool) -> Json:
        return {"text": text}


class ChatChoice(Choice):
    def _entry(self, token: Token) -> Json:
        def entry(symbol: int, log_prob: float | None) -> Json:
            return {
                "token": self._name(symbol),
                "logprob": log_prob,
                "bytes": [*self._bytes(symbol)],
            }

        return entry(token.symbol, token.log_prob) | {
            "top_logprobs": [entry(*pair) for pair in token.top]
        }

    def _listed(self, entries: list[Json]) -> Json:
        return {"content": entries}

    def _content(self, text: str, *, whole: bool) -> Json:
        role = {"role": "assistant"} if whole or len(self._texts) == 1 else {}
        return {"message" if whole else "delta": role | {"content": text}}
