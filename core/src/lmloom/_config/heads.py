"""The head of a language model, and the lack of one."""

from collections.abc import Iterator, Sequence

import attrs
from torch import Tensor, nn

from lmloom._interfaces.blueprint import Blueprint
from lmloom._interfaces.conversation import Conversation
from lmloom._interfaces.example import Example
from lmloom._interfaces.head import Framing, Head, Row


@attrs.frozen(kw_only=True)
class TokenHead(Head):
    """A logit for each symbol of the vocabulary, at every position.

    An example is laid out as BOS prompt [EOS] answer, and the answer and its EOS are scored.
    A conversation is laid out by the model's chat template.
    """

    outputs = takes = "tokens"
    judges = pooled = False
    implies = {}  # noqa: RUF012

    def texts(self, example: Example) -> Sequence[str] | None:
        if isinstance(example, Conversation):
            return ()
        return (
            example.texts + example.targets
            if len(example.texts) == 1 <= len(example.targets)
            else None
        )

    def rows(self, example: Example, ids: list[list[int]], framing: Framing) -> Iterator[Row]:
        if isinstance(example, Conversation):
            yield from framing.transcribe(example)
            return
        bos, eos = framing.tokenizer.bos, framing.tokenizer.eos
        whole = [*ids[0], eos] if framing.end_prompt and ids[0] else ids[0]
        answers = [[*answer, eos] for answer in ids[1:]]
        for prompt, targets, cut in framing.truncate(whole, answers, framing.context):
            row = [bos, *prompt, *targets[:-1]]
            yield Row(row, range(len(prompt), len(row)), targets, len(prompt) + 1, cut)

    def size(self, vocab_size: int) -> int:
        return vocab_size

    def initialise(self, matrix: Tensor) -> None:
        nn.init.zeros_(matrix)


@attrs.frozen(kw_only=True)
class NoHead(TokenHead):
    """No outputs at all, for a model that only gives `encodings`. It cannot be trained."""

    outputs = takes = "none"

    def size(self, vocab_size: int) -> int:
        return 0

    def build(self, blueprint: Blueprint) -> nn.Module:
        return nn.Sequential()
