"""Each row of a file that a command is given gets one answer."""

import gzip
import io
import json
from pathlib import Path

import attrs
import pytest

import lmloom
from lmloom import Example
from lmloom_transfer.translation import Translation
from support import python, sentences, tiny, train
from tasks import task

pytestmark = pytest.mark.filterwarnings("always::UserWarning")

TEXTS = ["the dog\nbarks", "", "the cat"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
FILES = {
    "a.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "a.json": json.dumps(RECORDS, indent=1),
    "a.csv": 'text\n"the dog\nbarks"\n""\nthe cat\n',
}


@pytest.fixture
def untrained():
    """Like a model from the hub, it has no [data]."""
    lmloom.build({"tokenizer": "byte", "encoder": {"type": "rnn", "width": 4}}).save("run")
    for name, content in FILES.items():
        Path(name).write_text(content)


@pytest.mark.usefixtures("untrained")
def test_a_model_without_data_reads_a_file_as_a_run_does(cli):
    (figures,) = cli("eval", "run", "a.jsonl", "--set", "data.field=text", "--json")
    assert figures["bytes"] == len("".join(TEXTS))
    assert cli("eval", "run", "a.jsonl", "--json") == [figures]


@pytest.mark.usefixtures("untrained")
@pytest.mark.parametrize("name", FILES)
def test_commands_take_a_field_of_records(cli, monkeypatch, name):
    flags = "run", "--input", name, "--set", "data.field=text"
    assert [row["text"] for row in cli("score", *flags, "--json")] == TEXTS
    assert [row["prompt"] for row in cli("generate", *flags, "--max-tokens=1", "--json")] == TEXTS
    assert [len(row["ids"]) for row in cli("tokenize", *flags, "--json")] == [13, 0, 7]
    assert [cli(command, *flags).count("\n") for command in ("score", "tokenize")] == [3, 3]
    packed = io.BytesIO(gzip.compress(FILES[name].encode()))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(packed))
    piped = cli("score", "run", "--input=-", "--set", "data.field=text", "--json")
    assert [row["text"] for row in piped] == TEXTS


@pytest.mark.usefixtures("untrained")
@pytest.mark.parametrize("name", FILES)
def test_records_are_read_by_their_text_or_refused(name):
    assert list(lmloom.cli.read_texts([], name)) == TEXTS
    assert list(lmloom.cli.read_texts([], name, "")) == FILES[name].splitlines()
    Path(name).write_text(FILES[name].replace("text", "words"))
    with pytest.raises(lmloom.LmloomError, match=r"holds records.*data\.field"):
        list(lmloom.cli.read_texts([], name))


def test_a_run_reads_records_by_its_own_field_and_lines_as_lines(cli):
    rows = json.dumps([{"text": line} for line in sentences(50).splitlines()])
    train(tiny(rows, data={"field": "text"}), "run")
    for name, content in FILES.items():
        Path(name).write_text(content)
        assert [row["text"] for row in cli("score", "run", "--input", name, "--json")] == TEXTS
    Path("a.txt").write_text("text\nmore\n")
    assert len(cli("score", "run", "--input", "a.txt", "--json")) == 2
    assert "only data.field" in cli("score", "run", "--input=a.txt", "--set=data.feld=a", status=2)


def test_a_carriage_return_inside_a_line_of_standard_input_makes_no_text():
    code = "import lmloom; print(list(lmloom.cli.read_texts([], '-')))"
    assert python("-c", code, input="a\rb\nc\n") == "['a\\rb', 'c']\n"


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\nfine\n""\ndull\n""\n', ["fine", "", "dull", ""]),
        ("a.csv", "text\nfine\n\ndull\n\n", ["fine", "", "dull"]),
        ("a.csv", "text\r\r\nfine\r\r\ndull\r\r\n", ["fine", "dull"]),
        ("a.csv", "id,text\n1,fine\n,\n\n3,dull\n", ["fine", "", "dull"]),
        ("a.txt", "ID, Text\n1, fine\n", ["fine"]),
        ("a.txt", '[{"text": "fine"}, {"text": ""}]', ["fine", ""]),
        ("a.txt", "Text, please\nfine\ndull\n", ["Text, please", "fine", "dull"]),
        ("a.txt", "Text, please\nNo, thanks\n", ["Text, please", "No, thanks"]),
        ("a.txt", "text,please\nfine\n", ["text,please", "fine"]),
        ("a.txt", "so\rfine\ndull\u2028too\n", ["so\rfine", "dull\u2028too"]),
    ],
)
def test_predict_answers_each_row_in_order(cli, name, content, texts):
    (model := lmloom.build(task("table"))).save("run")
    Path(name).write_bytes(content.encode())
    found = cli("predict", "run", "--input", name, "--json")
    assert [row["probabilities"] for row in found] == [
        pytest.approx(row["probabilities"]) for row in model.predict(texts)
    ]


def test_a_tagger_takes_a_field_of_records(cli):
    lmloom.build(task("conll")).save("run")
    Path("a.json").write_text(FILES["a.json"])
    found = cli("predict", "run", "--input=a.json", "--set=data.field=text", "--json")
    assert found == lmloom.load("run").predict(TEXTS)


def test_minimal_pairs_and_n_best_lists_may_be_arrays(cli, untrained):
    Path("a.json").write_text(json.dumps([{"sentence_good": "a", "sentence_bad": "b c"}] * 2))
    assert cli("eval", "run", "a.json", "--json") == [{"pairs": 2, "accuracy": 1}]
    Path("a.json").write_text(json.dumps([{"hyps": [{"text": "a", "score": 0}]}], indent=1))
    assert cli("rescore", "run", "a.json", "--json") == [{"id": 1, "text": "a"}]


@attrs.frozen
class Echo(Translation):
    def _answers(self, model, contexts):
        return {text: lmloom.Generation(text=text, finish="eos", ids=()) for text in contexts}


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("我今天在Google工作。", "zh"),
        ("今日は東京で働きます。", "char"),
        ("오늘 일합니다", "char"),
        ("วันนี้ฉันทำงาน", "char"),
        ("I work in Beijing (北京) today.", "13a"),
        ("Я сегодня работаю в Москве.", "13a"),
    ],
)
def test_exact_translations_get_a_bleu_of_100_in_any_script(text, tokenizer):
    model = lmloom.build(tiny(model={"context": 64}))
    figures = Echo().figures(model, [Example(text, text)], [])
    assert figures["bleu"] == pytest.approx(100)
    assert f"tok:{tokenizer}|" in figures["signature"]
    chosen = Echo(bleu_tokenizer="intl").figures(model, [Example(text, text)], [])
    assert "tok:intl|" in chosen["signature"]
