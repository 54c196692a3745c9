"""The head of a language model, and the lack of one."""

from collections.abc import Iterator, Sequence

import attrs
from torch import Tensor, nn

import lmloom


@attrs.frozen(kw_only=True)
class Tokens(lmloom.Head):
    """A logit for each symbol of the vocabulary, at every position.

    An example is laid out as BOS prompt [EOS] answer, and the answer and its EOS are scored.
    A conversation is laid out by the model's chat template.
    """

    outputs = takes = "tokens"
    judges = pooled = False
    implies = {}  # noqa: RUF012

    def texts(self, example: lmloom.Example) -> Sequence[str] | None:
        if isinstance(example, lmloom.Conversation):
            return ()
        fits = len(example.texts) == 1 and len(example.targets) >= 1
        return example.texts + example.targets if fits else None

    def rows(
        self, example: lmloom.Example, ids: list[list[int]], framing: lmloom.Framing
    ) -> Iterator[lmloom.Row]:
        if isinstance(example, lmloom.Conversation):
            yield from framing.transcribe(example)
            return
        bos, eos = framing.tokenizer.bos, framing.tokenizer.eos
        whole = [*ids[0], eos] if framing.end_prompt and ids[0] else ids[0]
        answers = [[*answer, eos] for answer in ids[1:]]
        for prompt, targets, cut in framing.truncate(whole, answers, framing.context):
            row = [bos, *prompt, *targets[:-1]]
            yield lmloom.Row(row, range(len(prompt), len(row)), targets, len(prompt) + 1, cut)

    def size(self, vocab_size: int) -> int:
        return vocab_size

    def initialise(self, matrix: Tensor) -> None:
        nn.init.zeros_(matrix)


@attrs.frozen(kw_only=True)
class NoHead(Tokens):
    """No outputs at all, for a model that only gives `encodings`. It cannot be trained."""

    outputs = takes = "none"

    def size(self, vocab_size: int) -> int:
        return 0

    def build(self, blueprint: lmloom.Blueprint) -> nn.Module:
        return nn.Sequential()
