"""`rescore`, and `eval` on minimal pairs."""

import json
from pathlib import Path

import pytest

import lmloom
from lmloom_scoring.rescoring import rescore
from support import tiny, train, write_records


@pytest.fixture(scope="module")
def model():
    """It knows which animal makes which sound, in lower case."""
    return train(tiny(train={"steps": 80, "batch_size": 16}))


def write(rows, name="in.jsonl"):
    return write_records(name, rows)


def utterance(ref, **scores):
    hyps = [{"text": text.replace("_", " "), "score": score} for text, score in scores.items()]
    return {"id": ref, "ref": ref, "hyps": hyps}


LISTS = [
    utterance("THE DOG BARKS", THE_DOG_PURRS=-1, THE_DOG_BARKS=-1.5),
    utterance("THE OWL HUMS", THE_OWL_HOOTS=-99, THE_OWL_HUMS=-1),
]


def test_the_pick_changes_at_the_weight_that_evens_the_totals(model):
    wrong, right = map(float, model.score(["the dog purrs", "the dog barks"], eos=False))
    even = 0.5 / (right - wrong)
    below, above = (rescore(model, write(LISTS), weight=even * k) for k in (0.99, 1.01))
    assert [pick["text"] for pick in below.picks] == ["THE DOG PURRS", "THE OWL HUMS"]
    assert [pick["text"] for pick in above.picks] == ["THE DOG BARKS", "THE OWL HUMS"]
    assert (above.case, above.wer_before, above.wer_after) == ("lower", pytest.approx(1 / 6), 0)
    tuned = rescore(model, write([LISTS[0] | {"ref": "THE DOG PURRS"}], "test"), tune="in.jsonl")
    assert even < tuned.weight <= even + 0.05
    assert tuned.wer_after > tuned.wer_before


def test_the_command_and_a_file_as_windows_saves_it(model, cli):
    model.save("run")
    rows = [{key.upper(): row[key] for key in ("id", "hyps")} for row in LISTS]
    Path("n best.txt").write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig", newline="")
    picks = cli("rescore", "run", "n best.txt", "--weight", 1, "--json")
    assert picks == [{"id": row["id"], "text": row["ref"]} for row in LISTS]
    (summary,) = cli("rescore", "run", write(LISTS), "--summary", "--case", "keep", "--json")
    assert summary.keys() == {"weight", "case", "wer_before", "wer_after"}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"ref": "A", "hyps": []}, 'line 2: "hyps" is empty'),
        ({"ref": "A", "hyp": []}, 'line 2: "hyps" is missing. Did you mean "hyp"'),
        ({"ref": "A", "hyps": ["A"]}, r"line 2, hyps\[0\]: expected a JSON object"),
        (utterance("A", A="high"), r'line 2, hyps\[0\]: "score" must be a number'),
        (utterance("A", A=float("nan")), '"score" is nan'),
        ({"hyps": LISTS[0]["hyps"]}, 'line 2: "ref" is missing'),
    ],
)
def test_a_bad_list_is_named_with_its_line(model, second, message):
    with pytest.raises(lmloom.LmloomError, match=message):
        rescore(model, write([LISTS[0], second]))


def pair(good, bad):
    return {"UID": "sounds", "sentence_good": f"the {good}", "sentence_bad": f"the {bad}"}


def test_minimal_pairs_give_the_accuracy_and_a_tie_is_wrong(model):
    write([pair("dog barks", "dog purrs"), pair("cat purrs", "cat hoots")], "right.jsonl")
    write([pair("dog purrs", "dog barks"), pair("owl", "owl")], "wrong.jsonl")
    assert model.evaluate("right.jsonl") == {"pairs": 2, "accuracy": 1}
    table = "Sentence_Bad;sentence_good\ndog purrs;dog barks\n"
    assert model.evaluate({"text": table}) == {"pairs": 1, "accuracy": 1}
    by_file = {"right": 1, "wrong": 0}
    assert model.evaluate("*.jsonl") == {"pairs": 4, "accuracy": 0.5, "by_file": by_file}
    assert "perplexity" in model.evaluate({"text": 'A story of "sentence_good".'})
    with pytest.raises(lmloom.LmloomError, match='line 2: there is no column "sentence_bad"'):
        model.evaluate(write([pair("a", "b"), {"sentence_good": "a"}]))
