import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import lmloom
from support import python


@pytest.fixture
def model(run):
    return lmloom.load(run, device="cpu")


def test_train_reports_what_eval_does(cli):
    (summary,) = cli("train", "model.toml", "--out", "run", "--set", "train.steps=3", "--json")
    assert (summary["steps"], summary["parameters"]) == (
        3,
        lmloom.check("model.toml")["parameters"],
    )
    assert [summary["validation"]] == cli("eval", "run", "--device=cpu", "--json")
    assert {"tokens", "bytes", "loss", "perplexity", "word_perplexity", "bits_per_byte"} < set(
        summary["validation"]
    )


def test_train_needs_no_spec(cli):
    shown = cli("train", "--preset=default", "--data=input.txt", "--set=train.steps=2", "--out=run")
    assert "Saved run after 2 steps" in shown
    assert "bits per byte" in shown


def test_eval_takes_a_split_or_a_file(cli, model):
    assert cli("eval", "run", "--split=test", "--device=cpu", "--json") == [
        model.evaluate(split="test")
    ]
    figures = cli("eval", "run", "input.txt", "--stride=2", "--context=8", "--device=cpu", "--json")
    assert figures == [model.evaluate("input.txt", stride=2, context=8)]


def test_an_infinite_figure_is_null(cli, run):
    Path("one word.txt").write_text("x" * 999)
    assert cli("eval", "run", "one word.txt", "--json")[0]["word_perplexity"] is None


def test_score_gives_a_line_for_each_line(cli, model):
    Path("lines.txt").write_bytes(b"\xef\xbb\xbfthe dog\r\n\r\n[red]the cat")
    rows = cli("score", "run", "--input=lines.txt", "--no-eos", "--given=so ", "--json")
    assert [(row["text"], row["tokens"]) for row in rows] == [
        ("the dog", 7),
        ("", 0),
        ("[red]the cat", 12),
    ]
    expected = model.score("the dog", given="so ", eos=False).log_prob
    assert rows[0]["log_prob"] == pytest.approx(expected, rel=1e-4)
    assert cli("score", "run", "[red]the cat").endswith("\t13\t[red]the cat\n")


def test_generate_streams_what_json_gives(cli, model):
    command = ["generate", "run", "--prompt=the", "--max-tokens=9", "--device=cpu"]
    options = {"max_tokens": 9, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "seed": 4}
    flags = ["--temperature=0.7", "--top-k=5", "--top-p=0.9", "--seed=4"]
    text = model.generate("the", **options).text
    assert cli(*command, *flags, "--json") == [{"text": text, "finish": "length"}]
    assert cli(*command, *flags) == text + "\n"
    assert cli(*command, "--temperature=0") == cli(*command, "--decoder=greedy")


def test_tokenize(cli, run):
    assert cli("tokenize", "run", "hé", "--json") == [{"ids": [104, 195, 169]}]
    assert cli("tokenize", "run", "hé") == "104 195 169\th|\\xc3|\\xa9\n"


def test_list_and_describe(cli):
    (listing,) = cli("list", "encoder", "--json")
    assert ("encoder", "lstm", "recurrent") in [
        (p["kind"], p["name"], p["plugin"]) for p in listing["parts"]
    ]
    assert "rate = 0.1  (a number, at least 0 and below 1)" in cli(
        "describe", "regularizer", "dropout"
    )
    assert "train  (one or more paths, required)" in cli("describe", "data", "text")


def test_check_prints_a_spec_that_can_be_trained(cli):
    assert tomllib.loads(cli("check", "model.toml")) == lmloom.check("model.toml")["spec"]


def test_init_writes_a_spec_whose_comments_are_the_presets_choices(cli):
    Path("specs").mkdir()
    cli("init", "specs/new.toml", "--data=input.txt")
    lines = Path("specs/new.toml").read_text().splitlines()
    uncommented = [line.removeprefix("# ") for line in lines if "Uncomment" not in line]
    Path("specs/all.toml").write_text("\n".join(uncommented))
    assert lmloom.check("specs/all.toml") == lmloom.check("specs/new.toml")


def test_registry_is_an_option_before_or_after_the_command(cli):
    Path("other.toml").write_text("[plugins.recurrent]\nenabled = false")
    assert "gru" in cli("list")
    assert "gru" not in cli("list", "--registry=other.toml")
    assert "cannot read" in cli("--registry=absent.toml", "list", status=2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train absent.toml --out new", "cannot read absent.toml"),
        ("train --out new", "give a spec"),
        ("train model.toml --out new --set steps", "--set takes key=value"),
        ("train model.toml --out new --set train.device=tpu", 'no device "tpu"'),
        ("train model.toml --out new --set optimizer.lr=1e38", "diverged"),
        ("train model.toml --out input.txt", "is a file"),
        ("train model.toml --out input.txt/new", "cannot write"),
        ("train model.toml --out run", "already holds a run"),
        ("train model.toml --out run --resume --overwrite", "cannot go with"),
        ("train --data input.txt --preset defualt --out new", 'Did you mean "default"'),
        ("init model.toml", "exists"),
        ("eval absent", "no such folder"),
        ("eval run absent.txt", "no file found"),
        ("eval run input.txt --split test", "not both"),
        ("score run", "give either"),
        ("score run --input absent.txt", "cannot read"),
        ("generate run --temperature -1", "temperature: expected a number, at least 0"),
        ("generate run --max-tokens -1", "negative"),
        ("list encoders", 'Did you mean "encoder"'),
        ("describe encoder LSTM", 'Did you mean "lstm"'),
    ],
)
def test_a_mistake_exits_with_two_and_a_short_message(cli, run, command, message):
    complaint = cli(*command.split(), status=2).partition("error: ")[2]
    assert message in complaint
    assert len(complaint) < 300


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_says_how_to_resume(cli, number):
    arguments = "train model.toml --out run --set train.steps=5000"
    command = [sys.executable, "-m", "lmloom", *arguments.split()]
    inherited = signal.signal(number, signal.SIG_DFL)  # Under nohup, a child would ignore it too.
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    signal.signal(number, inherited)
    with process:
        while not Path("run/metrics.jsonl").is_file() or not Path("run/metrics.jsonl").read_text():
            assert process.poll() is None, process.stderr.read()
        process.send_signal(number)
        assert process.stderr.read().endswith(f"To go on:\n  lmloom {arguments} --resume\n")
    assert process.returncode == 130
    assert cli("score", "run", "the dog", "--json")[0]["tokens"] == 8


def test_standard_input_and_python_dash_m(run):
    output = python("-m", "lmloom", "tokenize", "run", "--input", "-", "--json", input="a\nbc\n")
    assert output == '{"ids": [97]}\n{"ids": [98, 99]}\n'


@pytest.mark.slow
def test_training_goes_on_when_nobody_reads_its_progress(cli):
    command = [sys.executable, "-m", "lmloom", "train", "model.toml", "--out=run"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        process.stderr.close()
    assert lmloom.load("run").summary["steps"] == 6


def test_init_takes_what_the_reader_needs(cli):
    Path("in.jsonl").write_text(
        json.dumps({"body": "a few words"}) + "\n" + json.dumps({"body": "b"})
    )
    cli("init", "new.toml", "--data=in.jsonl", "--set=data.field=body")
    assert tomllib.loads(Path("new.toml").read_text())["data"] == {
        "train": "in.jsonl",
        "field": "body",
    }


def test_several_prompts_several_samples_and_each_tokens_score(cli, run):
    Path("prompts.txt").write_bytes(b"the dog\r\n\r\nthe owl hoots\r\n")
    options = ["generate", "run", "--max-tokens", 8, "--json"]
    rows = cli(*options, "--input", "prompts.txt", "--temperature", 0)
    prompts = [row.pop("prompt") for row in rows]
    assert prompts == ["the dog", "", "the owl hoots"]
    assert rows == [cli(*options, "--prompt", each, "--temperature", 0)[0] for each in prompts]
    (row,) = cli(*options, "--samples", 8, "--seed", 1)
    assert len({sample["text"][0] for sample in row["samples"]}) > 2
    (row,) = cli("score", "run", "ab", "--per-token", "--json")
    tokens = [(t["id"], t["text"]) for t in row["per_token"]]
    assert tokens == [(97, "a"), (98, "b"), (256, "<EOS>")]
    assert sum(token["log_prob"] for token in row["per_token"]) == pytest.approx(row["log_prob"])


@pytest.mark.slow
def test_pipes_in_and_out(cli, run):
    text = Path("input.txt").read_text()
    piped = json.loads(python("-m", "lmloom", "eval", "run", "-", "--json", input=text))
    assert [piped] == cli("eval", "run", "input.txt", "--json")

    Path("many.txt").write_text("a\n" * 50_000)
    command = [sys.executable, "-m", "lmloom", "tokenize", "run", "--input=many.txt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"97\ta\n"
        process.stdout.close()
        assert process.stderr.read() == b""


ESCAPES = "a\x1b]0;title\x07\x9b2J\r\tb"


@pytest.mark.parametrize(
    ("terminal", "shown"), [(True, r"a\x1b]0;title\x07\x9b2J\r" + "\tb"), (False, ESCAPES)]
)
def test_a_terminal_gets_escapes_as_text(cli, monkeypatch, terminal, shown, run):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert cli("score", "run", ESCAPES).endswith(f"\t{shown}\n")
    assert "\x1b" not in cli("describe", "encoder", ESCAPES, status=2)


@pytest.mark.slow
def test_a_pipe_gets_utf_8_whatever_the_code_page(run):
    windows = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = python("-m", "lmloom", "score", "run", "é 日本", env=windows, encoding="utf-8")
    assert output.endswith("\té 日本\n")
