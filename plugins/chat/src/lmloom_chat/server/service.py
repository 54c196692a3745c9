"""The model as clients see it: its prompts and its limits."""

from typing import NamedTuple

import lmloom
from lmloom_chat.server.batching import Batcher
from lmloom_chat.server.protocol import (
    TEXTS,
    TOKENS,
    Asked,
    ChatCompletion,
    Completion,
    Refusal,
)


class Prompt(NamedTuple):
    ids: list[int]
    hidden: int = 0  # the BOS that we put first
    text: str = ""


class Service:
    """`load` counts the jobs of the exchanges that are under way."""

    def __init__(self, batcher: Batcher, name: str) -> None:
        self.batcher, self.name, self.load = batcher, name, 0
        self.tokenizer, spec = batcher.model.tokenizer, batcher.model.spec
        self.template = lmloom.get("chat_template", "default")()
        self.longest = max(spec.model.context, TOKENS)
        self.context = self.longest if spec.encoder.recurrent else spec.model.context
        self.ending: int | None = None

    def prompts(self, asked: Asked) -> list[Prompt]:
        if (asked.max_tokens or 0) > self.longest:
            raise Refusal(400, f"max_tokens is at most {self.longest:,}", param="max_tokens")
        self._refuse_unknown([*asked.logit_bias], "logit_bias")
        prompts = self._prompts(asked)
        for length in (len(each.ids) for each in prompts if len(each.ids) > self.context):
            message = (
                f"the prompt has {length:,} tokens, and this model's context is {self.context:,}"
            )
            raise Refusal(400, message, code="context_length_exceeded")
        return prompts

    def _prompts(self, asked: Asked) -> list[Prompt]:
        if isinstance(asked, ChatCompletion):
            self.ending = (
                self.template.ending(self.tokenizer) if self.ending is None else self.ending
            )
            messages = lmloom.Conversation.of(asked.messages).messages
            return [Prompt(self.template.prompt(self.tokenizer, messages))]
        assert isinstance(asked, Completion)
        if len(asked.prompts) * asked.n > TEXTS:
            raise Refusal(400, f"a request may ask for at most {TEXTS} texts", param="prompt")
        return [*map(self._prompt, asked.prompts)]

    def _prompt(self, given: str | list[int]) -> Prompt:
        """Ids are taken as they are. A text gets the BOS that other tools would give it."""
        tokenizer, is_text = self.tokenizer, isinstance(given, str)
        ids = tokenizer.encode(given) if isinstance(given, str) else given
        self._refuse_unknown(ids, "prompt")
        bos = [tokenizer.bos] * (not ids or (is_text and tokenizer.adds_bos))
        return Prompt(
            bos + ids, len(bos), given if isinstance(given, str) else tokenizer.decode(ids)
        )

    def _refuse_unknown(self, ids: list[int], param: str) -> None:
        if not all(0 <= each < self.tokenizer.size for each in ids):
            raise Refusal(
                400, f"{param}: ids go from 0 to {self.tokenizer.size - 1:,}", param=param
            )
