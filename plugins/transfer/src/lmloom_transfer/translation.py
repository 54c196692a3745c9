"""Any text that answers a context."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import sacrebleu
from torch import Tensor

import lmloom


@attrs.frozen
class Translation(lmloom.Task):
    """Writes the answer to each context by beam search.

    `bleu` and `chrf` are sacrebleu's, with its defaults, on a scale to 100. `signature` says so in
    its own terms, for a paper.
    """

    reader = "pairs"
    slow = True

    beam: int = lmloom.option(4, "The width of the search; 1 is greedy.", at_least=1)
    length_penalty: float = lmloom.option(1.0, "Higher favours longer answers.", at_least=0)
    max_tokens: int | None = lmloom.option(
        None, "The longest answer; by default model.context.", at_least=1
    )

    def conflicts(self, spec: lmloom.Spec) -> Iterable[str]:
        if spec.head.outputs != "tokens":
            yield f'it writes tokens, and head.outputs is "{spec.head.outputs}"'

    def metrics(self, spec: lmloom.Spec) -> Sequence[str]:
        return "loss", "bleu", "chrf"

    def predict(
        self, model: lmloom.Model, inputs: Sequence[str | tuple[str, ...]]
    ) -> list[dict[str, Any]]:
        examples = [self.example(model.spec, each) for each in inputs]
        if any(len(example.texts) != 1 for example in examples):
            raise lmloom.LmloomError("this model answers one text at a time, not a pair")
        contexts = list(dict.fromkeys(e.texts[0] for e in examples if e.texts[0].strip()))
        search = {"width": self.beam, "length_penalty": self.length_penalty, "exhaustive": False}
        limit = self.max_tokens or model.spec.model.context
        written = model.generate(contexts, max_tokens=limit, decoder="beam", **search)
        answers = dict(zip(contexts, map(str, written), strict=True))
        return [{"text": answers.get(example.texts[0], "")} for example in examples]

    def figures(
        self, model: lmloom.Model, examples: Sequence[lmloom.Example], log_probs: Sequence[Tensor]
    ) -> dict[str, Any]:
        written = [each["text"] for each in self.predict(model, [e.texts for e in examples])]
        references = [[example.targets[0] for example in examples]]
        bleu = sacrebleu.BLEU()
        return {
            "bleu": bleu.corpus_score(written, references).score,
            "chrf": sacrebleu.CHRF().corpus_score(written, references).score,
            "signature": str(bleu.get_signature()),
        }
