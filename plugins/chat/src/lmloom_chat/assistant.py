"""Answers on the engine, which keeps what a conversation has read from one turn to the next."""

from collections.abc import Mapping, Sequence
from typing import Any

import lmloom

Messages = Sequence[Mapping[str, Any]]


class Assistant:
    """A model that answers conversations, with the `options` of `generate`."""

    def __init__(self, model: lmloom.Model, options: Mapping[str, Any]) -> None:
        self.model, self.engine = model, lmloom.Engine(model)
        self._template = lmloom.get("chat_template", "default")()
        stop = [*options.get("stop", ()), self._template.ending(model.tokenizer)]
        self.options = {**options, "stop": stop, "bos": False, "reply": True}
        model.generate([], **self.options)  # A wrong option is refused before the first message.

    def prompt(self, messages: Messages) -> list[int]:
        ids: list[int] = self._template.prompt(self.model.tokenizer, messages)
        return ids

    def whole_prompt(self, messages: Messages) -> list[int]:
        """The prompt's ids. A conversation that the model cannot see whole is refused."""
        ids, spec = self.prompt(messages), self.model.spec
        if len(ids) > spec.model.context and not spec.encoder.recurrent:
            raise lmloom.LmloomError(
                f'the conversation that ends in "{messages[-1]["content"][-30:]}" has '
                f"{len(ids):,} tokens, and this model's context is {spec.model.context:,}"
            )
        return ids

    def answers(self, conversations: Sequence[Messages]) -> list[lmloom.Generation]:
        prompts: list[Any] = [*map(self.whole_prompt, conversations)]
        return self.model.generate(prompts, **self.options)
