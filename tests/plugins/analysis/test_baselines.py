import collections
import json
import lzma
import math
import random
import re
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmloom
from lmloom_analysis import baselines
from lmloom_analysis.diagnostics import ngrams
from lmloom_analysis.diagnostics.ngrams import END, KneserNey
from lmloom_analysis.diagnostics.wording import standing
from support import LINES, MASKED, tiny, train

NAMES = ["uniform", "unigram", "kneser-ney", "xz", "model"]


def plain_bits(training, held_out, order=6):
    """Modified Kneser-Ney with dictionaries, over lists of documents."""

    def grams(documents):
        for document in documents:
            symbols = ("start", *document, END)
            yield from (symbols[max(i - order + 1, 0) : i + 1] for i in range(1, len(symbols)))

    counts = collections.Counter(grams(training))
    for length in range(order, 1, -1):
        counts.update([gram[1:] for gram in counts if len(gram) == length])
    after = collections.defaultdict(dict)
    for gram, count in counts.items():
        after[gram[:-1]][gram[-1]] = count

    def discounts(length):
        n = collections.Counter(count for gram, count in counts.items() if len(gram) == length)
        if n[1] and n[2] and n[3]:
            y = n[1] / (n[1] + 2 * n[2])
            found = [1 - 2 * y * n[2] / n[1], 2 - 3 * y * n[3] / n[2], 3 - 4 * y * n[4] / n[3]]
            if min(found) > 1e-9:
                return [0, *found]
        return [0, 0.5, 1, 1.5]

    by_length = {length: discounts(length) for length in range(1, order + 1)}

    def probability(gram):
        if not gram:
            return 1 / 257
        seen, discount = after[gram[:-1]], by_length[len(gram)]
        if not seen:
            return probability(gram[1:])
        count, freed = seen.get(gram[-1], 0), sum(discount[min(c, 3)] for c in seen.values())
        kept = count - discount[min(count, 3)]
        return (kept + freed * probability(gram[1:])) / sum(seen.values())

    return -sum(math.log2(probability(gram)) for gram in grams(held_out))


def as_text(documents):
    return np.array([symbol for document in documents for symbol in (*document, END)], np.uint16)


def words(count, seed, letters="abcdefghijklmnop"):
    """Lines that are all different."""
    draw = random.Random(seed).choices
    return "".join(
        " ".join("".join(draw(letters, k=4)) for _ in range(12)) + "\n" for _ in range(count)
    )


def on_files(training, validation, data=None, **tables):
    for name, text in (("train.txt", training), ("valid.txt", validation)):
        Path(name).write_bytes(text.encode(errors="surrogateescape"))
    data = {"train": "train.txt", "validation": "valid.txt"} | (data or {})
    return lmloom.build(tiny(data=data, **tables))


def figures(found):
    return {name: row["bits_per_byte"] for name, row in found.items() if name != "model"}


# The n-gram model

DOCUMENTS = st.lists(st.lists(st.sampled_from([0, 1, 97, 255]), max_size=80), min_size=1)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(DOCUMENTS, DOCUMENTS, st.integers(1, 7), st.sampled_from([3, 64, 2**18]))
def test_it_agrees_with_a_plain_twin(training, held_out, order, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngrams, "_BLOCK", block)
        found = KneserNey(as_text(training), order).bits(as_text(held_out + training))
    assert found == pytest.approx(plain_bits(training, held_out + training, order))


def test_a_bigram_has_its_hand_worked_value():
    """In "abab", a comes after two different symbols, and b and the end after one each."""
    a = (2 - 1) / 4 + (1 + 0.5 + 0.5) / 4 / 257
    b = end = (1 - 0.5) / 4 + (1 + 0.5 + 0.5) / 4 / 257
    expected = (0.5 + 0.5 * a) * (0.5 + 0.5 * b) * (0.25 + 0.5 * end)
    assert 2 ** -KneserNey(as_text([b"abab"]), 2).bits(as_text([b"ab"])) == pytest.approx(expected)


@pytest.mark.parametrize("context", [b"", b"ab", b"abca bd", b"never seen"])
def test_the_probabilities_of_the_next_symbol_sum_to_one(context):
    model = KneserNey(as_text(words(60, 0, "abcd").encode().splitlines()), 6)
    before = model.bits(np.array([*context], np.uint16))
    after = [model.bits(np.array([*context, symbol], np.uint16)) for symbol in range(257)]
    assert sum(2 ** (before - bits) for bits in after) == pytest.approx(1)


# The table


@pytest.mark.parametrize("tokenizer", ["byte", "char", {"type": "bpe", "vocab_size": 300}])
@pytest.mark.parametrize("data", [{}, LINES, {"documents": "line", "pack": True}])
def test_each_figure_is_of_the_models_own_bytes_and_ends(tokenizer, data, monkeypatch):
    monkeypatch.setattr(sys.modules[baselines.__module__], "_BLOCK", 101)
    texts = words(40, 0, "abяж三国"), words(8, 1, "abяж三国")
    model = on_files(*texts, data, tokenizer=tokenizer)
    training, held_out = (t.encode().splitlines() if data else [t.encode()] for t in texts)
    size, counts = sum(map(len, held_out)), collections.Counter(as_text(training).tolist())
    total = counts.total() + 257
    known, more = (b"".join(d + b"\xff" for d in documents) for documents in (training, held_out))
    added = len(lzma.compress(known + more)) - len(lzma.compress(known))

    found = baselines(model)
    assert figures(found) == {
        "uniform": pytest.approx((size + len(held_out)) * math.log2(257) / size),
        "unigram": pytest.approx(
            sum(math.log2(total / (counts[symbol] + 1)) for symbol in as_text(held_out)) / size
        ),
        "kneser-ney": pytest.approx(plain_bits(training, held_out) / size),
        "xz": pytest.approx(8 * added / size, abs=8 * 4 / size),  # The .xz format pads to 4 bytes.
    }
    assert found["model"] == {key: model.evaluate()[key] for key in ("bits_per_byte", "bytes")}
    assert {row["bytes"] for row in found.values()} == {size}
    assert found["xz"]["training_bytes"] == sum(map(len, training))


def test_nothing_that_is_held_out_is_learned():
    """Letters drawn from 16 cost 4 bits, and four in five bytes are letters."""
    held_out = words(30, 1)
    text = words(100, 0) + held_out + words(100, 2)
    cut = baselines(lmloom.build(tiny(text, data={"test": 0.2})))
    assert cut["xz"]["training_bytes"] == pytest.approx(0.7 * len(text), rel=0.03)
    removed = baselines(on_files(text, held_out))
    for found in (cut, removed):
        assert min(figures(found).values()) > 3.2
    kept = baselines(on_files(text, held_out, {"held_out_copies": "keep"}))
    assert max(kept[name]["bits_per_byte"] for name in ("kneser-ney", "xz")) < 1.5


def test_a_sample_comes_from_all_over_the_training_text():
    text = "".join(words(200, 0, letters) for letters in ("ab", "cd", "ef", "gh"))
    model = on_files(text, words(10, 1, "abcdefgh"))
    whole, sampled = baselines(model)["unigram"], baselines(model, sample_bytes=6000)["unigram"]
    assert (whole["training_share"], whole["training_bytes"]) == (1, len(text))
    assert sampled["training_bytes"] == pytest.approx(6000, rel=0.01)
    assert sampled["training_share"] == pytest.approx(6000 / len(text), rel=0.01)
    assert sampled["bits_per_byte"] == pytest.approx(whole["bits_per_byte"], rel=0.02)


def test_a_mixture_is_learned_from_each_source_that_is_trained_on():
    sources = [
        {"name": letters, "train": {"text": words(lines, 0, letters)}, "weight": weight}
        for letters, lines, weight in (("abcd", 400, 1), ("efgh", 20, 1), ("ijkl", 100, 0))
    ]
    model = lmloom.build(tiny(data={"type": "mixture", "sources": sources}))
    found = baselines(model)["xz"]
    assert found["training_bytes"] == pytest.approx(0.9 * 420 * 60, rel=0.01)
    assert found["bytes"] == model.evaluate()["bytes"] == pytest.approx(0.1 * 520 * 60, rel=0.05)

    # The small source is taken whole, so its letters are 960 of the sample's 4,000 bytes.
    data = {"type": "mixture", "sources": sources, "validation": {"text": "efgh" * 200}}
    sampled = baselines(lmloom.build(tiny(data=data)), sample_bytes=4000)["unigram"]
    assert sampled["training_bytes"] == pytest.approx(4000, rel=0.01)
    assert sampled["bits_per_byte"] == pytest.approx(math.log2(4257 / 241), rel=0.01)


@attrs.frozen
class Modest(lmloom.Tokenizer):
    """It claims nothing, has its EOS first, and drops a leading space as SentencePiece does."""

    lower: bool = False
    eos, size = 0, 257
    vocabulary = (b"", *(bytes([byte]) for byte in range(256)))

    def tokenize(self, text):
        raw = (text.lower() if self.lower else text).encode(errors="surrogateescape")
        return [byte + 1 for byte in raw]

    def decode_bytes(self, ids):
        return super().decode_bytes(ids).removeprefix(b" ")


def test_token_files_give_the_figures_of_their_text(monkeypatch):
    monkeypatch.setattr(sys.modules[baselines.__module__], "_BLOCK", 50)
    texts = words(40, 0, "三国演义"), words(40, 1, "三国演义").replace(" ", "。")
    for name, text in zip(("train.npy", "valid.npy"), texts, strict=True):
        np.save(name, [*Modest().tokenize(text), 0])
    data = {"type": "tokens", "train": "train.npy", "validation": "valid.npy"}
    found = baselines(lmloom.build(tiny(data=data, tokenizer=Modest())))
    assert figures(found) == figures(baselines(on_files(*texts)))


def test_xz_reaches_back_to_the_start_and_tells_an_end_from_any_byte():
    module = sys.modules[baselines.__module__]
    text = np.random.default_rng(0).integers(64, size=100_000).astype(np.uint16)
    assert module._xz_bits(text, text[:5000]) < 0.2 * 5000
    pairs = [np.array([a, b], np.uint16) for a in range(253, 257) for b in range(253, 257)]
    assert len({module._as_bytes(pair) for pair in pairs}) == len(pairs)


def test_one_byte_of_each_is_enough():
    found = baselines(on_files("a", "b"), sample_bytes=1)
    assert all(0 <= row["bits_per_byte"] < math.inf for row in found.values())


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        (MASKED, "this one fills gaps"),
        ({"tokenizer": {"type": "word", "vocab_size": 5}}, "loses some of the validation text"),
        ({"tokenizer": Modest(lower=True)}, "loses some of the validation text"),
        ({"data": {"validation": 0}}, "no validation split"),
    ],
)
def test_a_model_that_cannot_be_compared_is_refused_with_the_cause(tables, reason):
    with pytest.raises(lmloom.LmloomError, match=reason):
        baselines(lmloom.build(tiny(words(50, 0, "abcDEF"), **tables)))


def test_so_is_a_model_of_examples_or_with_no_data():
    turns = [
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "a"}]
        for n in range(20)
    ]
    Path("chat.jsonl").write_text("\n".join(json.dumps({"messages": own}) for own in turns))
    chat = tiny(data={"type": "chat", "train": "chat.jsonl"}, model={"context": 64})
    with pytest.raises(lmloom.LmloomError, match="learned to answer prompts"):
        baselines(lmloom.build(chat))
    with pytest.raises(lmloom.LmloomError, match="its text is not known"):
        baselines(lmloom.build({key: table for key, table in tiny().items() if key != "data"}))


def test_data_that_has_changed_or_gone_is_refused():
    model = on_files(words(20, 0), words(5, 1))
    Path("train.txt").write_text(words(20, 2))
    with pytest.raises(lmloom.LmloomError, match="the train split has changed"):
        baselines(model)
    Path("train.txt").unlink()
    with pytest.raises(lmloom.LmloomError, match=r"cannot read the run's data: .*train\.txt"):
        baselines(model)


# The command


def test_the_command_prints_the_table_and_what_was_learned_from(cli):
    Path("input.txt").write_text(words(50, 0))
    Path("valid.txt").write_text(words(10, 0))
    data = {"train": "input.txt", "validation": "valid.txt", "held_out_copies": "keep"}
    train(tiny(data=data), "run")
    (found,) = cli("inspect", "baselines", "run", "--json")
    assert [*found] == NAMES
    assert found == baselines(lmloom.load("run"))
    shown = cli("inspect", "baselines", "run")
    assert f"kneser-ney  {found['kneser-ney']['bits_per_byte']:.3f}" in shown
    assert "worse than counting 6-grams" in shown
    assert f"{found['xz']['training_bytes']:,} bytes, all of the training text" in shown
    assert "trained on 100% of the validation text" in shown
    sampled = cli("inspect", "baselines", "run", "--sample-bytes=600")
    assert re.search(r"6-grams of bytes +599 bytes, a sample of 20%", sampled)  # and one end
    assert re.search(r"compressor +150 bytes, a sample of 5%", sampled)
    assert "at least 1" in cli("inspect", "baselines", "run", "--sample-bytes=0", status=2)


@pytest.mark.parametrize(
    ("model", "phrase"),
    [
        (1.5, "better than counting 6-grams does: it needs 25% fewer bits"),
        (1.99, "about as well as"),
        (3.0, "worse than counting 6-grams does: it needs 50% more bits"),
        (math.inf, "rules out some of the text"),
    ],
)
def test_one_sentence_says_how_the_model_stands(model, phrase):
    assert phrase in standing(model, 2.0)
