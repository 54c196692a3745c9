"""A file that is given with no setting is read as what it is, and a run keeps that reading."""

import json
import tomllib
from pathlib import Path

import pytest

import lmloom
from support import python, sentences, tiny
from tasks import task

LINES = list(dict.fromkeys(sentences(200).splitlines()))[:40]
SMALL = {"tokenizer": "byte", "encoder": {"type": "rnn", "width": 4}, "train": {"steps": 2}}


def csv(header, cells):
    return f"{header}\n" + "".join(f"{n} {line},{cells(n)}\n" for n, line in enumerate(LINES))


REVIEWS = csv("Review,Sentiment", lambda n: ["bad", "good"][n % 2])
CHATS = "".join(json.dumps({"question": f"{n}?", "answer": "yes"}) + "\n" for n in range(20))


@pytest.mark.parametrize(
    ("name", "content", "found"),
    [
        ("a.csv", REVIEWS, {"type": "table", "text": "review", "label": "sentiment"}),
        (
            "a.csv",
            csv("premise,hypothesis,label", lambda n: f"so,{n % 2}"),
            {"type": "table", "text": ["premise", "hypothesis"], "label": "label"},
        ),
        ("a.csv", csv("source,target", str), {"type": "pairs"}),
        ("a.csv", csv("text,source", str), {}),
        ("a.jsonl", CHATS, {"type": "chat"}),
        ("a.conll", "Ada B-PER\nis O\n\n" * 9, {"type": "conll"}),
        ("a.txt", "Ada NNP B-PER\nis VBZ O\n\n" * 9, {"type": "conll"}),
        ("a.txt", sentences(20), {}),
    ],
    ids=[
        "reviews",
        "pairs of texts",
        "pairs",
        "a corpus",
        "chat",
        "conll",
        "tagged words",
        "prose",
    ],
)
def test_init_writes_down_what_the_file_is(name, content, found):
    Path(name).write_text(content)
    written = tomllib.loads(lmloom.init("new.toml", data=name).read_text())
    assert written["data"] == {"train": name, **found}


def test_reviews_give_a_classifier_that_resumes():
    Path("a.csv").write_text(REVIEWS)
    spec = SMALL | {"data": {"train": "a.csv"}}
    assert lmloom.train(spec, "run").predict("the dog")["label"] in ("bad", "good")
    assert (
        lmloom.train(spec, "run", resume=True, overrides={"train.steps": 3}).summary["steps"] == 3
    )


@pytest.mark.parametrize("keys", [{"type": "text"}, {"field": "review"}, {"stream": False}])
def test_a_spec_that_asks_for_running_text_gets_the_text_column(keys):
    Path("a.csv").write_text(REVIEWS)
    model = lmloom.build(SMALL | {"data": {"train": "a.csv", **keys}})
    assert [*model.passages("a.csv")] == [f"{n} {line}" for n, line in enumerate(LINES)]


def test_rival_columns_are_not_chosen_between():
    Path("a.csv").write_text(csv("text,sentiment,intent", lambda n: f"{n % 2},{n % 3}"))
    with pytest.raises(lmloom.LmloomError, match=r"data\.label names it"):
        lmloom.check(SMALL | {"data": {"train": "a.csv"}})


def test_a_stored_run_reads_a_separator_as_it_was_trained_to():
    Path("a.txt").write_text(content := "the dog\n<|endoftext|>\nthe cat\n")
    Path("b.csv").write_text("text,id\nabc,1\n")
    model = lmloom.load(Path(__file__).parents[1] / "releases/format-1/transformer")
    assert ["".join(model.passages(name)) for name in ("a.txt", "b.csv")] == [content, "abc"]


def test_a_run_that_learned_a_table_as_prose_goes_on_with_it():
    Path("a.csv").write_text(REVIEWS)
    model = lmloom.build(tiny(data={"type": "text", "train": "*.csv", "strict": False}))
    assert "".join(model.passages("a.csv")) == REVIEWS


@pytest.mark.parametrize(("usual", "other"), [("1", "1.0"), ("good", "Good."), ("ok", "\uff4fk")])
def test_a_label_is_one_however_it_is_written(usual, other):
    spec = task("table")
    content = csv("text,label", lambda n: ["0", usual, other, usual][n % 4])
    Path("train.txt").write_text(content, encoding="utf-8")
    model = lmloom.build(spec)
    assert model.spec.head.labels == ("0", usual)
    assert model.batch([lmloom.Example("a", other)]).targets[0, 0] == 1


def test_single_letters_in_two_cases_are_refused():
    spec = task("table")
    Path("train.txt").write_text(csv("text,label", lambda n: "aAb"[n % 3]))
    with pytest.raises(lmloom.LmloomError, match=r"one label or two.*head\.labels"):
        lmloom.build(spec)


def test_a_score_says_how_many_of_its_tokens_are_unknown(cli):
    lmloom.build(tiny(tokenizer="word")).save("run")
    known, unknown = cli("score", "run", "the dog", "the yak").splitlines()
    assert known.endswith("\tthe dog")
    assert unknown.endswith("\tthe yak\t1 unknown")


@pytest.mark.slow
def test_a_table_in_a_pipe_is_not_read_as_lines():
    code = """import lmloom
try: list(lmloom.cli.read_texts([], '-'))
except lmloom.LmloomError as error: print(error)"""
    assert "data.field=KEY" in python("-c", code, input="\nid,text\n1,a\n")
