"""Minimal pairs: does a model prefer the acceptable sentence?"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lmloom

GOOD, BAD = "sentence_good", "sentence_bad"


class MinimalPairs(lmloom.Evaluator):
    """Gives `eval` the accuracy on records with `sentence_good` and `sentence_bad`, as in BLiMP.

    A pair is right if the good sentence has the higher score. A tie is wrong.
    """

    def accepts(self, source: lmloom.Source) -> bool:
        """Any bytes will do here, so that `evaluate` can refuse another encoding by name."""
        with source.open(encoding=None) as file:
            start = file.read(2**16).encode(errors="ignore").decode("utf-8-sig").replace("\0", "")
        if f'"{GOOD}"' in start.lower() and "{" in start.partition('"')[0]:
            return True  # even if the JSON is broken, which `evaluate` will say
        return GOOD in lmloom.column_names(lmloom.Source(source.name, start), having=(GOOD, BAD))

    def evaluate(self, model: lmloom.Model, sources: Sequence[lmloom.Source]) -> dict[str, Any]:
        files = {source: list(_pairs(source)) for source in sources}
        verdicts = {source: _verdicts(model, pairs) for source, pairs in files.items() if pairs}
        every = [verdict for of_file in verdicts.values() for verdict in of_file]
        if not every:
            raise lmloom.LmloomError(f"there is no pair in {sources[0].name}")
        figures: dict[str, Any] = {"pairs": len(every), "accuracy": sum(every) / len(every)}
        if len(verdicts) > 1:
            names = [Path(source.name).stem for source in verdicts]
            names = names if len(set(names)) == len(names) else [file.name for file in verdicts]
            shares = (sum(of_file) / len(of_file) for of_file in verdicts.values())
            figures["by_file"] = dict(zip(names, shares, strict=True))
        return figures


def _pairs(source: lmloom.Source) -> Iterator[tuple[str, str]]:
    for record in lmloom.records(source, columns=dict.fromkeys((GOOD, BAD), "BLiMP's format")):
        yield record.text(GOOD), record.text(BAD)


def _verdicts(model: lmloom.Model, pairs: list[tuple[str, str]]) -> list[bool]:
    """A masked model has always seen its EOS, and does not do without."""
    texts = list(dict.fromkeys(text for pair in pairs for text in pair))
    scores = {
        score.text: score.log_prob for score in model.score(texts, eos=model.spec.objective.masked)
    }
    return [scores[good] > scores[bad] for good, bad in pairs]
