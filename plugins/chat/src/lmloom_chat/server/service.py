"""The model as clients see it: its prompts and its limits."""

from typing import NamedTuple

import lmloom
from lmloom_chat.server.batching import Batcher
from lmloom_chat.server.protocol import TEXTS, TOKENS, Asked, ChatCompletion, Completion, Refusal

_WORD = 64  # characters that one token may stand for, such as the one for an unknown word


class Prompt(NamedTuple):
    ids: list[int]
    hidden: int = 0  # the BOS that we put first
    text: str = ""


class Service:
    """`load` counts the jobs of the exchanges that are under way."""

    def __init__(self, batcher: Batcher, name: str, *, special_tokens: bool) -> None:
        self.batcher, self.name, self.load = batcher, name, 0
        self.tokenizer, spec = batcher.model.tokenizer, batcher.model.spec
        self._special_tokens = special_tokens
        self.template = lmloom.get("chat_template", "default")()
        self.longest = max(spec.model.context, TOKENS)
        self.context = self.longest if spec.encoder.recurrent else spec.model.context
        self.ending: int | None = None
        self._widest = max(_WORD, *map(len, self.tokenizer.vocabulary))

    def prompts(self, asked: Asked) -> list[Prompt]:
        if (asked.max_tokens or 0) > self.longest:
            raise Refusal(400, f"max_tokens is at most {self.longest:,}", param="max_tokens")
        self._refuse_unknown([*asked.logit_bias], "logit_bias")
        prompts = self._prompts(asked)
        for prompt in prompts:
            self._refuse_more(len(prompt.ids), "tokens")
        return prompts

    def _prompts(self, asked: Asked) -> list[Prompt]:
        if isinstance(asked, ChatCompletion):
            if self.ending is None:
                self.ending = self.template.ending(self.tokenizer)
            self._refuse_more(len(asked.messages), "messages")
            messages = lmloom.Conversation.of(asked.messages).messages
            self._refuse_more(sum(len(m["content"]) for m in messages), "characters", self._widest)
            return [Prompt(self.template.prompt(self.tokenizer, messages))]
        assert isinstance(asked, Completion)
        if len(asked.prompts) * asked.n > TEXTS:
            raise Refusal(400, f"a request may ask for at most {TEXTS} texts", param="prompt")
        return [*map(self._prompt, asked.prompts)]

    def _prompt(self, given: str | list[int]) -> Prompt:
        """Ids are taken as they are. A text gets the BOS that other tools would give it."""
        tokenizer = self.tokenizer
        if not isinstance(given, str):
            self._refuse_more(len(given), "tokens")
            self._refuse_unknown(given, "prompt")
            return Prompt(given or [tokenizer.bos], int(not given), tokenizer.decode(given))
        self._refuse_more(len(given), "characters", self._widest)
        if self._special_tokens:
            runs = tokenizer.tokenize_around(tokenizer.split_at_special(given))
            ids = [symbol for run in runs for symbol in run]
        else:
            ids = tokenizer.encode(given)
        if not ids or (tokenizer.adds_bos and ids[0] != tokenizer.bos):
            return Prompt([tokenizer.bos, *ids], 1, given)
        return Prompt(ids, 0, given)

    def _refuse_more(self, count: int, unit: str, per_token: int = 1) -> None:
        """What cannot possibly fit is refused before any work is spent on it."""
        if count > self.context * per_token:
            context = f"this model's context is {self.context:,} tokens"
            message = f"the prompt has {count:,} {unit}, and {context}"
            raise Refusal(400, message, code="context_length_exceeded")

    def _refuse_unknown(self, ids: list[int], param: str) -> None:
        if not all(0 <= symbol < self.tokenizer.size for symbol in ids):
            raise Refusal(
                400, f"{param}: ids go from 0 to {self.tokenizer.size - 1:,}", param=param
            )
