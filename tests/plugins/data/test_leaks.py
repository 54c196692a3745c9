"""Nothing that is held out is trained on, and a figure on what was trained on says so."""

import json
import random
import shutil
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmloom
import lmloom_analysis
from lmloom_data.documents import merged, without
from support import rewrite_spec, sentences, slow, tiny, train
from tasks import task
from unique import corpus_of, find_splits, prose, table, text_of, write

Text, Table, Pairs = (lmloom.get("data", name) for name in ("text", "table", "pairs"))

SECRET = prose(60, seed=1).upper()
COPIES = {
    "whole": lambda text: text,
    "at an offset": lambda text: text[254:2008] + "\n",
    "wrapped anew": lambda text: textwrap.fill(text, 31).replace("\n", "\r\n") + "\n",
    "one line": lambda text: text.replace("\n", " ") + "\n",
    "shuffled": lambda text: "".join(random.Random(1).sample(text.splitlines(True), 50)),
    "one row": lambda text: text.splitlines(True)[7],
    "many times": lambda text: text * 6,
}


def trained(data):
    return text_of(find_splits(data)["train"])


@pytest.mark.parametrize("name", ["validation", "test"])
@pytest.mark.parametrize("documents", ["file", "line"])
@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_leaves_training_in_any_layout_and_nothing_else_does(copy, documents, name):
    before, after = prose(200), prose(200, seed=2)
    options = {"validation": 0, name: write("held.txt.gz", SECRET), "documents": documents}
    splits = find_splits(Text(train={"text": before + COPIES[copy](SECRET) + after}, **options))
    assert "".join(text_of(splits["train"]).split()) == "".join((before + after).split())
    assert "".join(text_of(splits[name]).split()) == "".join(SECRET.split())


def test_a_copy_is_found_in_text_without_spaces():
    text = "".join(prose(500, letters="天地玄黃宇宙洪荒日月盈昃").split())
    left = trained(Text(train={"text": text}, validation={"text": text[3333:5000]}))
    assert not any(text[at : at + 12] in left for at in range(3333, 4988))
    assert len(left) == pytest.approx(len(text) - 1667, abs=50)


def test_copies_are_found_throughout_a_corpus_that_takes_many_batches(monkeypatch):
    monkeypatch.setattr("lmloom_data.hashes._BATCH", 2**12)
    monkeypatch.setattr("lmloom_data.hashes._BLOCK", 2**8)
    monkeypatch.setattr("lmloom_data.copies._MOST_PROBES", 2**7)
    own, secrets = prose(1200).splitlines(True), SECRET.splitlines(True)
    text = "".join("".join(own[20 * n : 20 * n + 20]) + line for n, line in enumerate(secrets))
    assert trained(Text(train={"text": text}, validation={"text": SECRET})) == "".join(own)


@pytest.mark.parametrize("how", ["itself", slow("link"), "copy"])
def test_a_held_out_file_in_the_training_folder_changes_nothing(how):
    spec = tiny(
        data={"train": "corpus", "validation": write("held/valid.txt", "Yes.\n" + SECRET + "No.")},
        tokenizer={"type": "bpe", "vocab_size": 300},
    )
    write("corpus/a.txt", prose(100))
    clean = train(spec)
    if how == "link":
        Path("corpus/b.txt").symlink_to(Path("held/valid.txt").absolute())
    else:
        shutil.copy("held/valid.txt", "corpus/b.txt")
    spec["data"]["validation"] = "corpus/b.txt" if how == "itself" else "held/valid.txt"
    model = train(spec, "run")
    assert [*model.tokenizer.vocabulary] == [*clean.tokenizer.vocabulary]
    assert lmloom.load("run").evaluate() == pytest.approx(clean.evaluate())
    assert "trained_on" not in model.evaluate("held/valid.txt")
    train(spec, "run", resume=True, overrides={"train.steps": 8})


@pytest.mark.parametrize("strategy", ["auto", "end", "each", "shuffled"])
@pytest.mark.parametrize("half", [None, 1])
def test_a_fraction_of_a_corpus_with_duplicates_is_not_trained_on(strategy, half):
    for name, seed in {"a": 0, "b": 1, "copy of a": 0}.items():
        write(f"corpus/{name}.txt", prose(150, seed))
    options = {"train": "corpus", "held_out_from": strategy}
    held_out = text_of(find_splits(Text(**options))["validation"]).splitlines()
    whole = {line for line in held_out if len(line) == 47}
    lines = set(trained(Text(**options, validation_half=half)).splitlines())
    assert (len(whole) > 20, len(lines) > 240, whole & lines) == (True, True, set())


@pytest.mark.parametrize("held_out", ["for all", "by a source", "a fraction"])
def test_no_source_of_a_mixture_trains_on_what_another_holds_out(held_out):
    one = {"name": "one", "train": write("one/a.txt", prose(100, 5).upper())}
    two = {"name": "two", "train": write("two.txt", prose(100) + SECRET), "validation": 0}
    data = {"type": "mixture", "sources": [one, two]}
    if held_out == "a fraction":
        one |= {"train": write("secret.txt", SECRET), "validation": 0.5}
    else:
        (data if held_out == "for all" else one)["validation"] = write("one/b.txt", SECRET)
        one["train"] = "one"
    corpus = corpus_of(lmloom.build(tiny(data=data)).spec.data)
    splits = corpus.train, corpus.split("validation")
    train, validation = ("".join(split.passages(None)).splitlines() for split in splits)
    assert (len(validation) >= 30, set(train) & set(validation)) == (True, set())


@pytest.mark.parametrize("named", ["ids/b.bin", "copy.bin"])
def test_a_held_out_file_of_ids_is_not_trained_on(named):
    Path("ids").mkdir()
    for name, size in {"ids/a.bin": 500, "ids/b.bin": 100, "copy.bin": 100}.items():
        (np.arange(size, dtype=np.uint16) % 200 + 1).tofile(name)
    model = train(tiny(data={"type": "tokens", "train": "ids", "validation": named}))
    assert find_splits(model.spec.data)["train"].spans == [(0, 500)]
    assert [model.evaluate(f).get("trained_on") for f in ("ids/a.bin", "ids/b.bin")] == [1, None]


def test_short_lines_that_recur_are_no_leak():
    def play(seed):
        speeches = prose(200, seed, words=3).splitlines()
        return "".join(
            f"== A room in the palace at night ==\nHAMLET:\n{s}\nYes.\n" for s in speeches
        )

    model = train(tiny(play(0), data={"validation": {"text": play(1)}}))
    assert trained(model.spec.data) == play(0)
    assert "trained_on" not in model.evaluate({"text": play(1)})


def test_a_toy_corpus_loses_its_real_copies_alone():
    data = Text(train={"text": sentences(3000) + SECRET}, validation={"text": sentences(300, 1)})
    assert trained(data) == sentences(3000) + SECRET
    data = Text(train=data.train, validation={"text": SECRET + sentences(300, 1)})
    assert trained(data) == sentences(3000)


def test_a_copy_of_a_held_out_file_goes_whatever_is_in_it():
    files = [write("a.txt", prose(50)), write("b.txt", "Yes.\n" * 50)]
    assert trained(Text(train=files, validation=write("c.txt", "Yes.\n" * 50))) == prose(50)


def test_one_text_over_and_over_trains_and_is_known_not_to_be_held_out(capsys):
    model = lmloom.train(tiny(prose(2, words=30) * 100))
    assert "the same text over and over" in capsys.readouterr().err
    assert model.evaluate()["trained_on"] == pytest.approx(1)


@pytest.mark.parametrize("reader", ["table", "conll", "pairs"])
def test_a_toy_task_keeps_all_its_examples(reader):
    assert len(find_splits(lmloom.build(task(reader)).spec.data)["train"].keys()) == 120


@pytest.mark.parametrize("validation", ["a.txt", "b.txt"])
def test_data_that_is_all_held_out_is_refused_unless_the_spec_keeps_it(validation):
    write("b.txt", SECRET)
    spec = tiny(data={"train": write("a.txt", SECRET), "validation": validation})
    with pytest.raises(lmloom.LmloomError, match=r'a\.txt is .* data\.held_out_copies = "keep"'):
        lmloom.check(spec)
    assert train(spec, overrides={"data.held_out_copies": "keep"}).evaluate()["trained_on"] == 1


def rows(name, keys, *values):
    return write(name, "".join(json.dumps(dict(zip(keys, v, strict=True))) + "\n" for v in values))


def test_a_row_is_a_copy_by_all_of_its_text_whatever_its_label():
    keys, own = ("a", "b", "label"), [(line, "so", "x") for line in prose(20).splitlines()]
    own += [("a dog runs in the park all day", "it moves", "x"), *[("Yes.", "Yes.", "x")] * 3]
    held_out = [(own[20][0], "it is a pet", "x"), ("a  cat", "it sits", "y"), own[-1]]
    data = Table(
        train=rows("t.jsonl", keys, ("a cat", "it sits", "x"), *own),
        validation=rows("v.jsonl", keys, *held_out),
        text=("a", "b"),
    )
    splits = find_splits(data)
    assert [example.texts for example in splits["train"].examples()] == [row[:2] for row in own]
    assert len([*splits["validation"].examples()]) == 3
    assert "cat" not in "".join(corpus_of(data).sample())


def test_another_answer_to_a_held_out_prompt_is_a_copy():
    keys, prompts = ("source", "target"), prose(20).splitlines()
    data = Pairs(
        train=rows("t.jsonl", keys, *((prompt, "one") for prompt in prompts)),
        validation=rows("v.jsonl", keys, (prompts[3], "another")),
    )
    kept = [example.texts[0] for example in find_splits(data)["train"].examples()]
    assert kept == prompts[:3] + prompts[4:]


def test_aligned_files_that_are_held_out_leave_the_training_folder():
    for seed, name in enumerate(["a.de", "a.en", "v.de", "v.en"]):
        write(f"c/{name}", prose(20, seed))
    splits = find_splits(Pairs(train="c", validation="c/v.de", source="de", target="en"))
    assert {Path(example.file).name for example in splits["train"].examples()} == {"a.de"}


@pytest.mark.parametrize("more", [prose(8, 1, words=3), table("x" * 8, seed=1)])
def test_held_out_text_leaves_the_unlabelled_text(more):
    files = {
        "train": write("t.csv", table("xy" * 4)),
        "validation": write("v.csv", table("xyx", 1)),
    }
    spec = task("table", data=files, train={"steps": 1})
    train(spec, "teacher")
    spec["data"]["unlabelled"] = write("more.txt", more)
    spec["objective"] = {"type": "kl", "teacher": "teacher"}
    model = train(spec | {"train": {"epochs": 1, "batch_size": 1, "device": "cpu"}})
    texts, words = prose(8, 1, words=3).splitlines(), b" ".join(model.tokenizer.vocabulary).decode()
    assert model.summary["steps"] == 8 + 5
    assert [text[:5] in words for text in texts] == [False] * 3 + [True] * 5


@given(*[st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)] * 2)
def test_spans_are_sets_of_bytes(some, others):
    def listed(spans):
        return [n for span in spans for n in range(*span)]

    left = without(merged(some), merged(others))
    assert listed(left) == sorted(set(listed(some)) - set(listed(others)))
    assert left == merged(left)


def test_eval_heads_a_figure_on_training_text(cli, monkeypatch):
    monkeypatch.setenv("LMLOOM_CACHE", "cache")
    own = prose(300)
    train(tiny(data={"train": write("a.txt", own), "held_out_from": "end"}), "run")
    write("half.txt", textwrap.fill(own[: len(SECRET)] + SECRET, 50))
    assert cli("eval", "run", "a.txt").startswith("Not held out: the model was trained on 90% ")
    assert "held out" not in cli("eval", "run") + cli("eval", "run", write("new.txt", SECRET))

    def shares(*files):
        return [cli("eval", "run", file, "--json")[0].get("trained_on") for file in files]

    shutil.rmtree("cache")  # The files are enough.
    assert shares("half.txt") == [pytest.approx(0.5, abs=0.07)]
    Path("a.txt").rename("moved.txt")  # So is the cache.
    assert shares("half.txt", "moved.txt") == pytest.approx([0.5, 0.9], abs=0.07)
    shutil.rmtree("cache")
    assert shares("moved.txt", "new.txt") == [0.9, None]


def test_the_share_is_estimated_from_a_bounded_sample(monkeypatch):
    monkeypatch.setattr("lmloom_data.trained_on._MOST", 500)
    model = train(tiny(prose(4000, seed=7), data={"validation": 0}))
    share = model.evaluate({"text": prose(300, seed=7) + prose(900, seed=8)})["trained_on"]
    assert share == pytest.approx(0.25, abs=0.1)


def test_eval_says_how_many_rows_were_trained_on():
    files = {"train": write("t.csv", table("xy" * 50)), "validation": 0.1}
    model = train(task("table", data=files, train={"steps": 1}))
    assert model.evaluate("t.csv")["trained_on"] == pytest.approx(0.9)
    assert "trained_on" not in model.evaluate()
    seen = next(find_splits(model.spec.data)["train"].examples()).texts[0]
    assert model.evaluate({"text": table("xyx", 1) + f"{seen},y\n"})["trained_on"] == 0.25


def test_a_stored_run_keeps_a_split_that_leaks_and_says_so(monkeypatch):
    spec = tiny(data={"train": write("a.txt", SECRET + prose(480) + SECRET)})
    before = {"data.held_out_from": "end", "data.held_out_copies": "keep"}
    loss = train(spec, "run", overrides=before).summary["validation"]["loss"]
    lines = Path("run/spec.toml").read_text().splitlines(True)
    text = "".join(line for line in lines if not line.startswith("held_out_"))
    rewrite_spec("run", tomllib.loads(text))
    monkeypatch.setenv("LMLOOM_CACHE", "another")
    figures = lmloom.load("run").evaluate()
    assert (figures["loss"], figures["trained_on"]) == pytest.approx((loss, 1), abs=0.03)
    resumed = train(spec, "run", resume=True, overrides={"train.steps": 8})
    assert resumed.spec.data.held_out_copies == "keep"


def test_outputs_inside_the_corpus_are_not_data(repository):
    write("corpus/court/trial.json", '{"verdict": "guilty"}')
    data = Text(train="corpus", field="")
    write("corpus/a.txt", prose(50))
    before, spec = corpus_of(data).fingerprints(), tiny() | {"data": data}
    train(spec, "corpus/run", overrides={"train.keep": 1})
    write("corpus/run/logs/notes.txt", "The loss fell.")
    lmloom_analysis.sweep(tiny(data={"train": "corpus", "field": ""}), "corpus/study", seeds=2)
    shutil.copytree(repository / "tests/releases/corpora-0.2/trial", "corpus/tried")
    assert corpus_of(data).fingerprints() == before
    assert lmloom.read_run("corpus/study/seed=1")["data"] == before
    assert [Path(source.name).name for source in data.train.sources()] == ["a.txt", "trial.json"]


def test_a_report_and_an_export_inside_the_corpus_are_not_data(cli):
    files = [write("corpus/a.txt", prose(50)), write("corpus/b.html", "<!doctype html>\n<p>Hi")]
    train(tiny(), "run")
    cli("report", "run", "--out", "corpus/study.html")
    for name in ("out/config.json", "out/model.safetensors", "out/tokenizer.json", "model.gguf"):
        write(f"corpus/{name}", "{}")
    found = Text(train="corpus").train.sources()
    assert [Path(source.name) for source in found] == [Path(file).absolute() for file in files]


def test_a_run_inside_another_is_listed_and_a_checkpoint_is_not():
    train(tiny(train={"keep": 2}), "run").save("run/tuned")
    assert [Path(run["folder"]).name for run in lmloom_analysis.list_runs()] == ["run", "tuned"]


@pytest.mark.parametrize("letters", ["abcdefghijkl", "абвгдежзэюяé"])
def test_letter_case_does_not_hide_a_copy(letters):
    own, secret = prose(100, letters=letters), prose(20, 1, letters=letters)
    assert trained(Text(train={"text": own + secret.title()}, validation={"text": secret})) == own
    keys, lines = ("text", "label"), own.splitlines()
    data = Table(
        train=rows("t.jsonl", keys, *((f"{line} .", "x") for line in lines)),
        validation=rows("v.jsonl", keys, (f"{lines[0].capitalize()}.", "x")),
    )
    assert [row.texts[0][:-2] for row in find_splits(data)["train"].examples()] == lines[1:]


def test_conversations_are_compared_by_round():
    def talk(*texts):
        return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]

    lines, thanks = prose(40).splitlines(), talk("Thank you very much for that!", "Not at all.")
    own = [talk(*lines[n : n + 4]) + thanks for n in range(0, 40, 4)]
    held_out = [[{"role": "system", "content": "Be kind."}, *own[0][:2]], own[1][2:]]
    data = lmloom.get("data", "chat")(
        train=rows("t.jsonl", ["messages"], *zip(own)),
        validation=rows("v.jsonl", ["messages"], *zip(held_out)),
    )
    assert [list(row.messages) for row in find_splits(data)["train"].examples()] == own[2:]


@pytest.mark.parametrize(
    "name", ["{}.txt", slow("ptb.{}.txt"), slow("{}/a.txt"), "{}-00000-of-00001.txt"]
)
def test_files_that_are_named_for_splits_are_those_splits(name):
    for seed, split in enumerate(["train", "valid", "test"]):
        write(f"corpus/{name.format(split)}", prose(30, seed))
    spec = tiny(data={"train": "corpus"})
    splits = find_splits(train(spec, "run").spec.data)
    assert [*map(text_of, splits.values())] == [prose(30, seed) for seed in range(3)]
    train(spec, "run", resume=True, overrides={"train.steps": 7})
    pooled = lmloom.build(spec, overrides={"data.validation": 0, "data.test": 0})
    assert len(trained(pooled.spec.data)) == 3 * len(prose(30))


def test_a_corpus_may_have_a_few_files_with_such_names():
    for seed, name in enumerate(["a", "b", "night_train", "the_test"]):
        write(f"corpus/{name}.txt", prose(30, seed))
    assert lmloom.build(tiny(data={"train": "corpus"})).spec.data.test == 0


def test_a_column_of_splits_is_refused():
    values = [(line, "xy"[n % 2], "test") for n, line in enumerate(prose(20).splitlines())]
    with pytest.raises(lmloom.LmloomError, match=r"split.*data\.ignore"):
        find_splits(Table(train=rows("t.jsonl", ("text", "label", "split"), *values)))


def test_a_later_stage_does_not_hold_out_what_an_earlier_one_trained_on():
    def stage(start, file, **data):
        return {"model": {"from": start}, "data": {"train": file, **data}, "train": {"steps": 1}}

    first = {"train": write("a.csv", table("xy" * 50)), "validation": 0.1, "held_out_from": "end"}
    train(task("table", data=first, train={"steps": 1}), "first")
    assert "trained_on" not in train(stage("first", "a.csv")).evaluate()
    second = train(stage("first", write("b.csv", table("xy" * 20, seed=1))), "second")
    assert second.evaluate("a.csv")["trained_on"] == pytest.approx(0.9)
    write("more.csv", table("xy" * 55))
    for start in ("first", "second"):
        with pytest.raises(lmloom.LmloomError, match=r"first was trained on .* data\.validation"):
            lmloom.check(stage(start, "more.csv"))
    assert train(stage("second", "more.csv", held_out_copies="keep")).evaluate()["trained_on"] > 0.6


@pytest.mark.parametrize("reader", ["text", "table", "conll", "pairs"])
def test_a_toy_task_may_have_a_second_stage_with_another_split(reader):
    spec = tiny() if reader == "text" else task(reader, model={"context": 32})
    train(spec, "first", overrides={"train.steps": 1})
    data = spec["data"] | {"validation": 0.3}
    later = train({"model": {"from": "first"}, "data": data, "train": {"steps": 1}})
    assert "trained_on" not in later.evaluate()
