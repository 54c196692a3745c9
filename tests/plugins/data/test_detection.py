"""A file that is given with no setting is read as what it is, and a run keeps that reading."""

import json
import tomllib
from pathlib import Path

import pytest

import lmloom
from support import python, sentences, tiny
from tasks import task
from unique import read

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
        ("a.csv", csv("text,source", str), {"type": "text"}),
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
    model = lmloom.load(Path(__file__).parents[2] / "releases/format-1/transformer")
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


def jsonl(record):
    return "".join(json.dumps(record(n)) + "\n" for n in range(20))


def checked(name, content, **keys):
    Path(name).write_text(content)
    return lmloom.check(SMALL | {"data": {"train": name, "validation": 0, **keys}})


@pytest.mark.parametrize(
    ("header", "keys"),
    [
        ("text,airline_sentiment", {}),
        ("Review,Liked", {}),
        ("reviewText,overall", {}),
        ("text,target", {}),
        ("text,emotion", {}),
        ("question,label", {}),
        ("prompt,label", {}),
        ("Phrase,Sentiment", {}),
        ("text,spam", {"label": "spam"}),
        ("first,0", {"header": False}),
    ],
)
def test_a_plain_label_gives_a_classifier(header, keys):
    report = checked("a.csv", csv(header, lambda n: n % 2), **keys)
    assert [*report["spec"]["head"]["labels"]] == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "content", "setting"),
    [
        ("a.csv", csv("Text,Score", lambda n: n % 2), 'data.label = "Score"'),
        ("a.csv", "text,spam\n" + "a,0\n" * 600 + "b,1\n", 'data.label = "spam"'),
        ("a.csv", csv("text,gist", lambda n: f"in short {n}"), 'data.target = "gist"'),
    ],
    ids=["few values", "sorted", "another text"],
)
def test_a_column_that_could_be_learned_needs_a_type(name, content, setting):
    with pytest.raises(lmloom.LmloomError, match=f'{setting}.*data.type = "text"'):
        checked(name, content)
    assert len(checked(name, content, type="text")["ignored_fields"]) == 1


@pytest.mark.parametrize("more", [{"url": "a.org"}, {"source": "web"}, {"language": "en"}])
def test_a_corpus_with_metadata_is_text(more):
    beside = {"id": 1, "date": "1 May 2020", "score": 0, **more}
    report = checked("a.jsonl", jsonl(lambda n: {"text": f"{n} dogs", **beside, "score": n % 3}))
    assert (report["spec"]["data"]["type"], report["ignored_fields"]) == ("text", sorted(beside))


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [("reviews.csv", REVIEWS, len(LINES)), ("train.jsonl", CHATS, 20)],
    ids=["table", "chat"],
)
def test_a_readme_beside_examples_is_not_read(name, content, rows):
    Path("set").mkdir()
    for file, text in {"README.md": "# Data\nSome.\n", "LICENSE": "MIT\n", name: content}.items():
        Path("set", file).write_text(text)
    report = lmloom.check(SMALL | {"data": {"train": "set", "validation": 0}})
    assert report["data"]["train"]["records"] == rows


def talk(n, answer="yes", **keys):
    return [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": answer, **keys}]


def test_a_bare_list_of_messages_is_a_conversation():
    assert checked("a.jsonl", jsonl(talk))["data"]["train"]["turns"] == 40
    with pytest.raises(lmloom.LmloomError, match="this is one message"):
        checked("a.jsonl", jsonl(lambda n: talk(n)[n % 2]))


@pytest.mark.parametrize(
    "more", [{"sql_context": "CREATE TABLE a"}, {"text": "Tom is 7."}, {"A": "x", "B": "y"}]
)
def test_what_stands_beside_a_question_is_refused_by_name(more):
    content = jsonl(lambda n: {"question": f"{n}?", "answer": "B", **more})
    with pytest.raises(lmloom.LmloomError, match=f'"({"|".join(more)})" bears on.*"context"'):
        checked("a.jsonl", content)


def test_a_schema_is_a_context_and_a_filled_template_or_a_subject_is_none():
    record = {"question": "How old?", "answer": "7", "schema": "age", "type": "Sums and such"}
    assert read("chat", json.dumps(record), "a.jsonl")[0].texts == ("age\n\nHow old?",)
    record = {"instruction": "Add them.", "output": "7", "text": "Task: Add them. Answer: 7"}
    assert checked("a.jsonl", json.dumps(record))["ignored_fields"] == ["text"]


def test_masks_refusals_and_second_texts_are_used():
    messages = [*talk(1, masked=True), *talk(2, trainable=False), *talk(3, "", refusal="No.")]
    assert read("chat", json.dumps({"messages": messages}), "a.jsonl")[0].targets == ("No.",)
    report = checked("a.csv", csv("text,text_pair,label", lambda n: f"so,{n % 2}"))
    assert [*report["spec"]["data"]["text"]] == ["text", "text_pair"]


def test_a_row_with_nothing_to_learn_can_be_left_out():
    with pytest.warns(UserWarning, match="line 3: a text is empty"):
        assert len(read("table", "text,label\na,x\n,y\nb,y\n", "a.csv")) == 2
    content = jsonl(lambda n: {"question": f"{n}?", "answer": None if n == 3 else "yes"})
    with pytest.raises(lmloom.LmloomError, match=r"line 4.*data\.skip_unanswered"):
        checked("a.jsonl", content)
    assert checked("a.jsonl", content, skip_unanswered=True)["data"]["train"]["records"] == 19


def test_stray_quotes_swallow_no_rows():
    content = 'text,label\nfine,x\n"so good,x\nbad one,y\nit is 5",y\n'
    with pytest.raises(lmloom.LmloomError, match="line 3: a quote here makes one cell of 3 lines"):
        read("table", content, "a.csv")
    assert len(read("table", content, "a.csv", quoted=False)) == 4
    assert len(read("table", content, "a.csv", strict=False)) == 2
    assert len(read("table", 'text,label\n"Hi, you\nso, then\nbye",x\n', "a.csv")) == 1
