"""New text, all at once or as it comes."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
import torch

from lmloom._errors import LmloomError, SpecError
from lmloom._inference.cursor import Cursor
from lmloom._interfaces.decoder import Decoder
from lmloom._network.network import Network
from lmloom._registry.discovery import catalog
from lmloom._tables.origins import Layer, Origins
from lmloom._tables.reader import TableReader

_ROWS = 64  # prompts continued at once
_LOOK_BACK = 4  # tokens that can change how the next is spelled, as by a space between words


@attrs.frozen(kw_only=True)
class Generation:
    """A continuation, without its prompt or its EOS. `str(generation)` is the text."""

    text: str
    finish: Literal["eos", "length"]
    ids: tuple[int, ...] = attrs.field(repr=False)

    def __str__(self) -> str:
        return self.text


def make_decoder(decoder: Decoder | str, options: Mapping[str, Any]) -> Decoder:
    """A decoder by name or as an object, with `options` checked and set."""
    named = catalog().find("decoder", decoder).load() if isinstance(decoder, str) else decoder
    reader = TableReader(Origins([Layer("", options)]))
    made: Decoder = reader.read(Decoder, {**options, "type": named})
    if reader.problems:
        raise SpecError("the decoder", reader.problems)
    return made


class Writer:
    """Continues prompts with one decoder and one stream of random numbers."""

    def __init__(self, model: Network, decoder: Decoder, max_tokens: int, seed: int | None) -> None:
        if max_tokens < 0:
            raise LmloomError(f"max_tokens cannot be negative, got {max_tokens}")
        self.model, self.decoder, self.max_tokens = model, decoder, max_tokens
        self.tokenizer = model.tokenizer
        self.generator = None
        if seed is not None:
            self.generator = torch.Generator(model.device).manual_seed(seed % 2**64)

    def generate(self, prompts: Sequence[str]) -> list[Generation]:
        encoded = [self.tokenizer.encode(prompt) for prompt in prompts]
        by_length = sorted(range(len(prompts)), key=lambda i: len(encoded[i]))
        outputs: list[list[int]] = [[] for _ in prompts]
        for start in range(0, len(prompts), _ROWS):
            group = by_length[start : start + _ROWS]
            for row, symbol in self._symbols([encoded[i] for i in group]):
                outputs[group[row]].append(symbol)
        return [self._finished(*pair) for pair in zip(encoded, outputs, strict=True)]

    def stream(self, prompt: str) -> Iterator[str]:
        """Pieces of text that never end inside a character, unless the last one does."""
        before = self.tokenizer.encode(prompt)
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        for _, symbol in self._symbols([before]):
            if text := utf8.decode(self._spell(before, [symbol])):
                yield text
            before = [*before[-_LOOK_BACK:], symbol]
        if text := utf8.decode(b"", final=True):
            yield text

    def _symbols(self, prompts: list[list[int]]) -> Iterator[tuple[int, int]]:
        """Each new token with its row. A row reads on in its prompt while shorter ones write."""
        position, eos = min(map(len, prompts)), self.tokenizer.eos
        starts = [[self.tokenizer.bos, *prompt[:position]] for prompt in prompts]
        cursor = Cursor(self.model, torch.tensor(starts))
        rows = list(range(len(prompts))) if self.max_tokens else []
        while rows:
            chosen = self.decoder.choose(cursor.log_probs(), self.generator).tolist()
            live = []
            for slot, row in enumerate(rows):
                written = position + 1 - len(prompts[row])
                if written <= 0:
                    chosen[slot] = prompts[row][position]
                else:
                    yield row, chosen[slot]
                if written <= 0 or (chosen[slot] != eos and written < self.max_tokens):
                    live.append(slot)
            cursor.extend([chosen[slot] for slot in live], live)
            rows, position = [rows[slot] for slot in live], position + 1

    def _finished(self, prompt: list[int], ids: list[int]) -> Generation:
        ended = ids[-1:] == [self.tokenizer.eos]
        ids = ids[:-1] if ended else ids
        text = self._spell(prompt, ids).decode(errors="replace")
        return Generation(text=text, finish="eos" if ended else "length", ids=tuple(ids))

    def _spell(self, before: list[int], ids: list[int]) -> bytes:
        tail, decode = before[-_LOOK_BACK:], self.tokenizer.decode_bytes
        return decode([*tail, *ids])[len(decode(tail)) :]
