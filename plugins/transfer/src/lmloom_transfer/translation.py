"""Any text that answers a context."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs
import regex
import sacrebleu
from torch import Tensor

import lmloom

# Spaces do not mark the words of these scripts, or in Korean mark whole phrases.
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
    r"\p{Javanese}\p{Balinese}\p{Tai_Tham}\p{Yi}]"
)


@attrs.frozen
class Translation(lmloom.Task):
    """Writes the answer to each context by beam search.

    `bleu` and `chrf` are sacrebleu's, on a scale to 100. BLEU's tokenizer suits the script of the
    references, and all else is the default. `signature` says so in sacrebleu's terms, for a paper.
    An answer that reaches `max_tokens` or the end of the context is marked as `cut`, and `eval`
    counts such `cut_answers`.
    """

    reader = "pairs"
    slow = True

    beam: int = lmloom.option(4, "The width of the search; 1 is greedy.", at_least=1, at_most=4096)
    length_penalty: float = lmloom.option(1.0, "Higher favours longer answers.", at_least=0)
    max_tokens: int | None = lmloom.option(
        None, "The longest answer; by default model.context.", at_least=1
    )
    bleu_tokenizer: Literal["auto", "13a", "intl", "zh", "char", "none"] = lmloom.option(
        "auto", '"auto" is "zh" for Chinese, "char" for other scripts without spaces, or "13a".'
    )

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.head.outputs != "tokens":
            yield f"it writes tokens, and the head predicts {spec.head.outputs}"

    def metrics(self, spec: lmloom.Spec) -> Sequence[str]:
        return "loss", "bleu", "chrf"

    def predict(
        self, model: lmloom.Model, inputs: Sequence[str | tuple[str, ...]]
    ) -> list[dict[str, Any]]:
        examples = [self.example(model.spec, text) for text in inputs]
        if any(len(example.texts) != 1 for example in examples):
            raise lmloom.LmloomError("this model answers one text at a time, not a pair")
        contexts = [example.texts[0] for example in examples]
        _refuse_if_too_long(model, contexts)
        answers = self._answers(model, contexts)
        cut = _cut(model, answers)
        return [
            {"text": str(answers.get(text, "")), **({"cut": True} if text in cut else {})}
            for text in contexts
        ]

    def figures(
        self, model: lmloom.Model, examples: Sequence[lmloom.Example], log_probs: Sequence[Tensor]
    ) -> dict[str, Any]:
        answers = self._answers(model, [example.texts[0] for example in examples])
        written = [str(answers.get(example.texts[0], "")) for example in examples]
        references = [[example.targets[0] for example in examples]]
        chosen, cut = self.bleu_tokenizer, _cut(model, answers)
        count = sum(example.texts[0] in cut for example in examples)
        bleu = sacrebleu.BLEU(tokenize=_suited(references[0]) if chosen == "auto" else chosen)
        return {
            "bleu": bleu.corpus_score(written, references).score,
            "chrf": sacrebleu.CHRF().corpus_score(written, references).score,
            "signature": str(bleu.get_signature()),
            **({"cut_answers": count} if count else {}),
        }

    def _answers(self, model: lmloom.Model, contexts: list[str]) -> dict[str, lmloom.Generation]:
        """An answer for each different context that is not blank."""
        asked = list(dict.fromkeys(filter(str.strip, contexts)))
        search = {"width": self.beam, "length_penalty": self.length_penalty, "exhaustive": False}
        limit = self.max_tokens or model.spec.model.context
        written = model.generate(asked, max_tokens=limit, decoder="beam", **search)
        return dict(zip(asked, written, strict=True))


def _room(model: lmloom.Model, context: str) -> float:
    """How long an answer can grow before the window moves off the start of its context."""
    spec = model.spec
    if spec.encoder.recurrent:
        return math.inf
    return spec.model.context - len(spec.as_prompt(model.tokenizer.encode(context)))


def _refuse_if_too_long(model: lmloom.Model, contexts: list[str]) -> None:
    if model.spec.data and model.spec.data.too_long in ("cut", "truncate"):
        return
    if long := [text for text in contexts if _room(model, text) < 1]:
        longest = max(len(model.tokenizer.encode(text)) for text in long)
        raise lmloom.LmloomError(
            f"{long[0][:60]!r}: this text leaves no room for an answer in model.context = "
            f"{model.spec.model.context:,}.\n  Too long: {len(long):,} of {len(contexts):,}. "
            f"The longest has {longest:,} tokens.\n  "
            'Give it in shorter parts, or set data.too_long to "cut".'
        )


def _cut(model: lmloom.Model, answers: Mapping[str, lmloom.Generation]) -> set[str]:
    """The contexts whose answers did not end, or not while all of the context was in sight."""
    return {
        text
        for text, answer in answers.items()
        if answer.finish != "eos" or len(answer.ids) > _room(model, text)
    }


def _suited(references: Sequence[str]) -> str:
    """sacrebleu's tokenizer for their script, among those that need nothing more installed."""
    letters = "".join(filter(str.isalpha, "".join(references)))
    unspaced = "".join(_UNSPACED.findall(letters))
    if len(unspaced) <= 0.3 * len(letters):
        return "13a"
    return "zh" if len(regex.findall(r"\p{Han}", unspaced)) > 0.95 * len(unspaced) else "char"
