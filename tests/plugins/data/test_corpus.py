import collections
import os
from pathlib import Path

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmloom
import unique
from lmloom_data import splits
from lmloom_data.documents import CHUNK, chunks
from lmloom_data.splits import SPLITS
from support import ENCODERS, sentences, tiny, train
from unique import corpus_of, find_split

Text, Byte = lmloom.get("data", "text"), lmloom.get("tokenizer", "byte")


def split_texts(text, **options):
    data = Text(train={"text": text}, **options)
    found = (find_split(data, name) for name in SPLITS)
    return [[piece.text for piece in split.chunks()] if split else [] for split in found]


def tokens_of(text, tokenizer=None, **options):
    split = find_split(Text(train={"text": text}, validation=0, **options), "train")
    return unique.tokens_of(split, tokenizer or Byte())


@given(st.lists(st.text("ab é\n.", max_size=30), max_size=8))
def test_pieces_are_bounded_and_do_not_depend_on_the_blocks(blocks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmloom_data.documents.CHUNK", 7)
        whole = list(chunks(["".join(blocks)]))
        assert list(chunks([iter(blocks)])) == whole
    assert "".join(piece.text for piece in whole) == "".join(blocks)
    assert all(0 < len(piece.text) <= 7 for piece in whole)
    assert [piece.last for piece in whole] == [piece is whole[-1] for piece in whole]


def test_a_long_document_gets_the_ids_of_one_encoding():
    text = sentences(4000).replace("\nthe cat", ".\n\n  the cat")
    bpe = lmloom.get("tokenizer", "bpe")(vocab_size=280).fit([text])
    tokens = tokens_of(text, bpe)
    assert len(text) > 3 * CHUNK
    assert tokens[:].tolist() == [*bpe.encode(text), bpe.eos]
    assert tokens.totals["words"] == len(text.split()) + 1


def test_a_word_longer_than_a_piece_counts_once():
    assert tokens_of("a" * (3 * CHUNK) + " b").totals["words"] == 2 + 1


@given(st.text("aé語😀", min_size=40), st.sampled_from([0.1, 0.25]), st.sampled_from([0, 0.3]))
def test_fractions_lose_and_repeat_nothing(text, validation, test):
    parts = ["".join(each) for each in split_texts(text, validation=validation, test=test)]
    assert "".join(parts) == text
    assert abs(len(parts[1].encode()) - validation * len(text.encode())) <= 4


def test_a_tenth_is_cut_where_nanogpt_cuts_tiny_shakespeare():
    train_text, validation, _ = split_texts("x" * 1_115_394, validation=0.1, held_out_from="end")
    assert (sum(map(len, train_text)), sum(map(len, validation))) == (1_003_854, 111_540)


def test_a_fraction_never_cuts_a_line():
    lines = [f"line {number}" for number in range(7)]
    cut = {"validation": 0.2, "test": 0.1, "held_out_from": "end"}
    parts = split_texts("\n".join(lines), documents="line", **cut)
    assert parts == [lines[:4], lines[4:6], lines[6:]]


def test_the_tokenizer_sees_training_text_only():
    spec = tiny("a" * 80 + "b" * 10 + "c" * 10, data={"test": 0.1}, tokenizer={"type": "char"})
    assert lmloom.build(spec).tokenizer.alphabet == "a"


def test_the_sample_is_bounded_seeded_and_spread(monkeypatch):
    monkeypatch.setattr(splits, "_SAMPLE_BYTES", 2000)
    text = "".join(f"{number:010}\n" for number in range(10_000))
    split = find_split(Text(train={"text": text}, documents="line", validation=0), "train")
    sample = [int(line) for line in split.sample(split.size)]
    assert 150 < len(sample) < 250
    assert min(sample) < 500 < 9500 < max(sample)
    assert [int(line) for line in split.sample(split.size)] == sample


class Wide(lmloom.Tokenizer):
    vocabulary = [b"?"] * 119_999
    calls = 0

    def tokenize(self, text):
        return [int(word) for word in text.split()]

    def tokenize_many(self, texts):
        self.calls += 1
        return super().tokenize_many(texts)


def test_ids_of_a_large_vocabulary_come_back_the_same():
    assert tokens_of("0 65535 65536 119998", Wide())[:].tolist() == [
        0,
        65535,
        65536,
        119998,
        119999,
    ]


def test_an_id_out_of_range_is_refused():
    with pytest.raises(lmloom.LmloomError, match="outside its vocabulary of 120000"):
        tokens_of("120000", Wide())


def test_text_is_tokenised_once_and_again_when_it_changes_or_is_damaged():
    tokenizer = Wide()
    first = tokens_of("1 2 3", tokenizer)
    assert tokens_of("1 2 3", tokenizer)[:].tolist() == first[:].tolist()
    assert tokenizer.calls == 1
    assert tokens_of("1 2 4", tokenizer)[:].tolist()[:3] == [1, 2, 4]
    os.truncate(first.shards[0].values, 4)
    with pytest.warns(UserWarning, match="is damaged"):
        assert tokens_of("1 2 3", tokenizer)[:].tolist()[:3] == [1, 2, 3]


def test_an_unwritable_cache_names_the_way_out(monkeypatch):
    Path("a file").touch()
    monkeypatch.setenv("LMLOOM_CACHE", "a file")
    with pytest.raises(lmloom.LmloomError, match="Set LMLOOM_CACHE"):
        tokens_of("some text")


def order_of(text, **tables):
    spec = lmloom.build(tiny(text, **tables)).spec
    return corpus_of(attrs.evolve(spec.data, validation=0)).training_set(spec).batches(4, 160)


def test_each_epoch_predicts_every_token_once_in_a_new_order():
    text = "".join(map(chr, range(48, 48 + 63)))  # With EOS, 16 windows of 4.
    order = order_of(text, model={"context": 4})
    epochs = [
        np.concatenate([order(step).targets.flatten() for step in range(first, first + 4)])
        for first in (0, 4)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [*text.encode(), 256]
    assert not np.array_equal(*epochs)


def test_lanes_read_on_from_where_they_stopped():
    order = order_of(sentences(30), encoder=ENCODERS["lstm"])
    first, second = order(0), order(1)
    assert second.ids[:, 0].tolist() == first.targets[:, -1].tolist()
    assert second.carry.follows


@pytest.mark.parametrize(("documents", "extra"), [("file", 1 / 16), ("line", 0)])
def test_bos_is_added_only_where_documents_do_not_supply_it(encoder, documents, extra):
    order = order_of(sentences(2000), encoder=encoder, data={"documents": documents})
    before = collections.Counter()
    for step in range(160):
        batch = order(step)
        before.update(
            chr(t) for i, t in zip(batch.ids[:, 0], batch.targets[:, 0], strict=True) if i == 256
        )
    added = before.total() - before["t"]
    assert added / 640 == pytest.approx(extra, abs=extra / 3)


def test_a_corpus_shorter_than_the_context_trains(encoder):
    model = train(tiny("short text", encoder=encoder, model={"context": 64}))
    assert model.summary["validation"]["tokens"] == 2


@pytest.mark.parametrize(("text", "documents"), [("a", "file"), ("a single line", "line")])
def test_a_corpus_too_short_to_split_says_so_and_leaves_no_folder(text, documents):
    with pytest.raises(lmloom.LmloomError, match=rf"too short.* {len(text)} bytes? in 1 document"):
        train(tiny(text, data={"documents": documents}), "run")
    assert not Path("run").exists()


def test_long_documents_are_split_and_the_epoch_ends():
    text = "short\n" * 6 + ("long " * 20 + "\n") * 6
    spec = tiny(text, data={"documents": "line", "stream": False, "validation": 0})
    model = train(spec, overrides={"train.epochs": 1})
    assert model.summary["steps"] == (6 + 6 * 7) / 4
    assert model.history[-1]["tokens"] == len(text)
