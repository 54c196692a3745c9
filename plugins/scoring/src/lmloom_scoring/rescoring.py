"""A second opinion on a speech recogniser's n best transcripts."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs
import jiwer

import lmloom

Case = Literal["auto", "keep", "lower", "sentence"]
PathLike = str | os.PathLike[str]

WEIGHTS = [step / 20 for step in range(41)]  # those that tuning tries
_CASES: dict[Case, Callable[[str], str]] = {
    "keep": str,
    "lower": str.lower,
    "sentence": lambda text: re.sub(r"\w", lambda first: first[0].upper(), text.lower(), count=1),
}


@attrs.frozen(kw_only=True)
class Utterance:
    id: Any
    reference: str | None
    texts: list[str]
    scores: list[float]
    log_probs: list[float] = attrs.Factory(list)

    def best(self, weight: float) -> str:
        """If the model rules out every text, the recogniser's score decides."""
        ours = (weight and weight * log_prob for log_prob in self.log_probs)
        totals = [(score + own, score) for score, own in zip(self.scores, ours, strict=True)]
        return self.texts[totals.index(max(totals))]


@attrs.frozen(kw_only=True)
class Rescoring:
    """The `id` and `text` of each pick. The word error rates are None without references."""

    picks: list[dict[str, Any]] = attrs.field(repr=False)
    weight: float
    case: Case
    wer_before: float | None
    wer_after: float | None


def rescore(
    model: lmloom.Model,
    file: PathLike,
    *,
    weight: float | None = None,
    tune: PathLike | None = None,
    case: Case = "auto",
    eos: bool | None = None,
) -> Rescoring:
    """Pick the text whose score plus `weight` times the model's log-probability is highest.

    The weight is 0.5, unless it is given or chosen on `tune`, a development file with references.
    The model reads each text in `case`, where "auto" is the one that it finds likeliest. Unless
    `eos` says otherwise, only a masked model reads an EOS, as it has never seen a text without.
    """
    if weight is not None and (tune or not 0 <= weight < float("inf")):
        raise lmloom.LmloomError("give a weight of 0 or more, or a file to tune it on, not both")
    eos = model.spec.objective.masked if eos is None else eos
    utterances, development = _read(file), _read(tune) if tune else []
    if development and development[0].reference is None:
        raise lmloom.LmloomError(f'{tune} has no "ref" to tune the weight on')
    case = _likeliest_case(model, development or utterances) if case == "auto" else case
    if development:
        scored = _scored(model, development, case, eos)
        weight = min(WEIGHTS, key=lambda tried: _error_rate(scored, tried) or 0)
    weight, scored = 0.5 if weight is None else weight, _scored(model, utterances, case, eos)
    return Rescoring(
        picks=[{"id": utterance.id, "text": utterance.best(weight)} for utterance in scored],
        weight=weight,
        case=case,
        wer_before=_error_rate(scored, 0),
        wer_after=_error_rate(scored, weight),
    )


def _read(file: PathLike) -> list[Utterance]:
    records = list(lmloom.records(lmloom.Source(os.fspath(file))))
    if not records:
        raise lmloom.LmloomError(f"there is no utterance in {file}")
    referenced, utterances = any("ref" in record for record in records), []
    for number, record in enumerate(records, 1):
        if not (hypotheses := record.records("hyps")):
            record.fail('"hyps" is empty')
        utterances.append(
            Utterance(
                id=record.get("id") if "id" in record else number,
                reference=record.text("ref") if referenced else None,
                texts=[hypothesis.text("text") for hypothesis in hypotheses],
                scores=[hypothesis.number("score") for hypothesis in hypotheses],
            )
        )
    return utterances


def _likeliest_case(model: lmloom.Model, utterances: Sequence[Utterance]) -> Case:
    """An unknown token is likely, so a case that makes more of them does not count."""

    def cost(case: Case) -> tuple[int, float]:
        scores = model.score([_CASES[case](u.texts[0]) for u in utterances[:16]], eos=False)
        unknown = sum(i == model.tokenizer.unknown for score in scores for i in score.ids)
        return unknown, -sum(map(float, scores))

    return min(_CASES, key=cost)


def _scored(
    model: lmloom.Model, utterances: Sequence[Utterance], case: Case, eos: bool
) -> list[Utterance]:
    texts = list(dict.fromkeys(text for utterance in utterances for text in utterance.texts))
    scores = model.score([_CASES[case](text) for text in texts], eos=eos)
    log_probs = dict(zip(texts, map(float, scores), strict=True))
    return [attrs.evolve(u, log_probs=[log_probs[text] for text in u.texts]) for u in utterances]


def _error_rate(utterances: Sequence[Utterance], weight: float) -> float | None:
    """Letter case is no error."""
    if utterances[0].reference is None:
        return None
    references = [str(utterance.reference).lower() for utterance in utterances]
    return float(jiwer.wer(references, [u.best(weight).lower() for u in utterances]))
