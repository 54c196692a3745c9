"""Prompts, each with an answer that was chosen over another."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

import lmloom
from lmloom_data.columns import Columns, warn_of
from lmloom_data.headers import QUESTIONS, WHOLE
from lmloom_data.options import strict_option, without_readmes
from lmloom_data.turns import Turns, role_of


@attrs.frozen(kw_only=True)
class Preferences(Columns):
    """A prompt, a chosen answer and a rejected one, in JSON, CSV, TSV or Parquet.

    The prompt may also be a `question` or an `instruction`, and a `system` prompt or a `context`
    goes with it. Without one, it is the whole words that the two answers start with. A pair of
    equal answers says nothing, and is left out. An empty answer is one that ends at once.

    Any of the three may be a list of messages, and the record is then a conversation.
    """

    outputs, answers = "tokens", 2
    implies = {"objective": "dpo"}  # noqa: RUF012

    unlabelled: Any = attrs.field(default=None, init=False, repr=False)
    prompt: str = lmloom.option("prompt", "Its column.")
    chosen: str = lmloom.option("chosen", "The better answer's.")
    rejected: str = lmloom.option("rejected", "The other's.")
    empty_answers: Literal["warn", "keep", "skip"] = lmloom.option(
        "keep", 'What becomes of a pair with one. "warn" keeps it, and gives its line.'
    )
    chat: bool = lmloom.option(False, "Read plain texts as a user's message and its answers, too.")
    strict: bool = strict_option()

    @property
    def paired(self) -> bool:
        return True

    @property
    def given(self) -> Mapping[str, str]:
        return {self.chosen: "data.chosen", self.rejected: "data.rejected"}

    def inputs(self, source: lmloom.Source) -> Iterator[tuple[str, ...]] | None:
        """Each row's chosen answer, and then its rejected one."""
        if not self.is_table(source):
            return None
        rows = self._rows(source, empty_rows=True)
        return (pair for example, _ in rows for pair in self._as_texts(example))

    def examples(self, sources: Sequence[lmloom.Source]) -> Iterator[lmloom.Example]:
        for source in without_readmes(sources, strict=self.strict):
            equal: list[int] = []
            empty: list[int] = []
            for example, turns in self._rows(source):
                if turns.problem:
                    turns.record.fail(turns.problem)
                rivals: Sequence[object] = example.targets
                if isinstance(example, lmloom.Conversation) and self.strict:
                    rivals = example.answers  # They may differ in their tool calls alone.
                if rivals[0] == rivals[1]:
                    equal.append(example.lines[0])
                    continue
                is_empty = not all(map(str.strip, example.targets))
                if is_empty and self.empty_answers == "warn":
                    empty.append(example.lines[0])
                if not (is_empty and self.empty_answers == "skip"):
                    yield example
            warn_of(source, equal, "the answers are equal, so the pair is left out")
            warn_of(source, empty, "an answer is empty")

    def ignored_fields(self, sources: Sequence[lmloom.Source]) -> Collection[str]:
        sources = without_readmes(sources, strict=self.strict)
        rows = itertools.chain.from_iterable(map(self._rows, sources))
        return dict.fromkeys(name for _, turns in rows for name in turns.unread)

    def _rows(
        self, source: lmloom.Source, empty_rows: bool = False
    ) -> Iterator[tuple[lmloom.Example, Turns]]:
        optional = self.header and self.prompt == "prompt"
        columns = self.given if optional else {self.prompt: "data.prompt", **self.given}
        prompts = [self.prompt, *(QUESTIONS if optional and self.strict else ())]
        first = None
        for record in self.records(source, columns, empty_rows=empty_rows):
            turns = Turns(source, record, self.ignore, strict=self.strict)
            prompt = turns.first(prompts)
            names = [prompt or self.prompt, self.chosen, self.rejected]
            if self.strict:
                names += WHOLE
            if self.chat or any(map(turns.has_messages, filter(turns.has, names))):
                yield self._conversation(turns, prompt), turns
                continue
            first = first or turns
            if bool(prompt) != bool(first.first(prompts)):  # If one row has a prompt, all must.
                (first if prompt else turns).text(prompt or first.first(prompts) or "")
            yield self._texts(turns, prompt), turns

    def _texts(self, turns: Turns, name: str | None) -> lmloom.Example:
        answers = [turns.text(self.chosen), turns.text(self.rejected)]
        prompt = turns.question(name) if name else _common_words(*answers)
        if not name:
            answers = [answer.removeprefix(prompt) for answer in answers]
        if self.strict:
            system = turns.system()
            if not (name or prompt) and (others := turns.doubtful()):
                turns.record.fail(
                    f"there is no prompt beside {', '.join(others)}. Name its field as "
                    "data.prompt, or list these fields in data.ignore."
                )
            prompt = "\n\n".join([*system, prompt])
            turns.account([prompt, *answers])
        lines = (turns.record.line,) * 2
        return lmloom.Example((prompt,), (*answers,), file=turns.source.name, lines=lines)

    def _conversation(self, turns: Turns, prompt: str | None) -> lmloom.Conversation:
        """Answers that repeat the messages before them need no prompt beside them."""
        one, other = (turns.messages(name, "assistant") for name in (self.chosen, self.rejected))
        pairs = zip(one[:-1], other[:-1], strict=False)
        shared = [a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        answers = [one[len(shared) :], other[len(shared) :]]
        if any(role_of(message) == "user" for message in shared):
            return turns.conversation(shared, answers)
        name = turns.first(["conversations"]) or prompt or turns.first(WHOLE) or self.prompt
        history = turns.history() if self.strict else []
        return turns.conversation([*history, *turns.asked(name), *shared], answers)

    def _as_texts(self, example: lmloom.Example) -> Iterator[tuple[str, str]]:
        """`predict` takes a prompt and an answer, which cannot hold the roles of more messages."""
        if isinstance(example, lmloom.Conversation) and self.strict:
            lengths = map(len, (example.messages, *example.answers))
            if max(lengths) > 1:
                raise lmloom.LmloomError(
                    f"{example.place()}: `predict` takes one message and its answer, and this "
                    "conversation has more. `eval` reads it whole."
                )
        return ((example.texts[0], answer) for answer in example.targets)


def _common_words(one: str, other: str) -> str:
    """It stops before a space, as a tokenizer would. Text without spaces may stop anywhere."""
    pairs = zip(f"{one} ", f"{other} ", strict=False)
    common = "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    words = re.match(r"(?s).*\s", common)
    return words[0].rstrip() if words else "" if common.isascii() else common
