import lzma
import re
import shutil

import pytest

import lmloom
from hub import public_model
from support import python, train

BOOKS = ["ar_michael_hart", "en_alice", "ru_captains_daughter", "zh_three_kingdoms_ch1-30"]


@pytest.mark.slow
def test_a_hand_written_loop_learns_and_generates(repository):
    output = python(repository / "examples/own_loop.py")
    before, after = map(float, re.findall(r"([\d.]+) bits per byte", output))
    assert after < 0.7 * before
    assert re.search(r"Called to .{20}", output, re.DOTALL)


@pytest.mark.slow
def test_the_chat_examples_answer(repository):
    folder = shutil.copytree(
        repository / "examples/chat", "chat", ignore=shutil.ignore_patterns("runs", "data")
    )
    python(f"{folder}/make_data.py")
    python(repository / "examples/python_docs.py", "docs.txt")
    base = {"preset": "llama", "data": {"train": "docs.txt"}, "model": {"context": 128}}
    train(base, "chat/runs/base", overrides={"train.steps": 200})
    question = [{"role": "user", "content": "What does math.sqrt do?"}]
    assert (
        train("chat/tune.toml").chat(question, temperature=0).text == "Return the square root of x."
    )
    public_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("lora", "grpo"):
        assert lmloom.check(f"chat/{name}.toml")["example"]


@pytest.mark.slow
def test_the_shakespeare_example_reaches_its_loss(repository, public_data):
    overrides = {"data.train": public_data / "tinyshakespeare/input.txt"}
    figures = train(repository / "examples/shakespeare.toml", overrides=overrides).evaluate(
        context=64
    )
    assert (figures["tokens"], figures["bytes"]) == (111_541, 111_540)
    assert figures["loss"] <= 1.88


@pytest.mark.slow
def test_the_default_preset_beats_xz_on_a_short_essay(public_data):
    path = public_data / "books/ar_michael_hart.txt"
    model = train({"data": {"train": path, "held_out_from": "end"}})
    figures, text = model.summary["validation"], path.read_bytes()
    whole, seen = (len(lzma.compress(each, preset=9)) for each in (text, text[: -figures["bytes"]]))
    assert figures["bits_per_byte"] < 8 * (whole - seen) / figures["bytes"]


@pytest.mark.parametrize("book", BOOKS)
@pytest.mark.slow
def test_bpe_shortens_a_book_and_gives_it_back(public_data, book):
    content = (public_data / "books" / f"{book}.txt").read_bytes()
    tokenizer = lmloom.get("tokenizer", "bpe")(vocab_size=1024).fit([content.decode()])
    ids = tokenizer.encode(content)
    assert tokenizer.decode_bytes(ids) == content
    assert len(ids) < len(content) / 2
