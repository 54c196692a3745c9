import collections
import functools
import itertools
import random
import re
from pydoc_data.topics import topics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmloom
from lmloom_tokenizers.bpe import BPE, WORDS
from lmloom_tokenizers.symbols import Byte, Char, Word
from support import sentences, slow, tiny, train

SAMPLE = [sentences(50), "naïve café 天下 😀😀  1234\t\r\n" * 3, "bad \udcff\udcfe bytes"]
FITTED = {"bpe": BPE(vocab_size=300).fit(SAMPLE), "byte": Byte(), "char": Char().fit(SAMPLE)}

each_tokenizer = pytest.mark.parametrize("tokenizer", FITTED.values(), ids=FITTED)
allow_unseen = pytest.mark.filterwarnings("ignore:the char tokenizer spells")
each_split = pytest.mark.parametrize("split", ["lmloom", "llama3"])


@each_tokenizer
@allow_unseen
@given(st.lists(st.binary() | st.text().map(str.encode)).map(b"".join))
def test_any_bytes_come_back(tokenizer, data):
    ids = tokenizer.encode(data)
    assert tokenizer.decode_bytes(ids) == data
    assert all(0 <= symbol < tokenizer.eos < tokenizer.size for symbol in ids)


@each_tokenizer
@allow_unseen
@given(st.lists(st.text() | st.just("a\udc80b\udcff")))
def test_a_batch_equals_its_texts_one_by_one(tokenizer, texts):
    assert list(map(list, tokenizer.tokenize_many(texts))) == list(map(tokenizer.encode, texts))


@each_tokenizer
@allow_unseen
@pytest.mark.parametrize("text", ["<|endoftext|>", "</s> <eos> [MASK]", "\x00\ufeff"])
def test_text_that_spells_a_special_token_is_ordinary(tokenizer, text):
    assert tokenizer.eos not in tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


@each_split
@pytest.mark.parametrize("character", [" ", slow("\n"), slow("a")])
def test_a_million_of_one_character_train_and_come_back(character, split):
    text = character * 1_000_000
    tokenizer = BPE(vocab_size=261, split=split).fit([text])
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert len(ids) == pytest.approx(1_000_000 / 16, rel=0.01)


def test_bpe_stops_early_and_reports_its_true_size():
    with pytest.warns(UserWarning, match="258 tokens, not the 1,000"):
        assert BPE(vocab_size=1000).fit(["ab"]).size == 258


def test_bpe_merges_from_the_left():
    tokenizer = BPE(vocab_size=258).fit(["aa"])
    assert [tokenizer.vocabulary[symbol] for symbol in tokenizer.encode("aaa")] == [b"aa", b"a"]


def test_each_merge_is_of_a_commonest_pair():
    """The plain twin: count every adjacent pair within words, merge, and count again."""
    text = sentences(300).replace("\n", " ").strip()
    tokenizer, words = (
        BPE(vocab_size=277).fit([text]),
        [list(w) for w in re.findall(r" ?\w+", text)],
    )
    assert len(tokenizer.merges) == 20
    for merge in tokenizer.merges:
        left, right = (part.replace("Ġ", " ") for part in merge)
        pairs = collections.Counter(pair for word in words for pair in itertools.pairwise(word))
        assert pairs[left, right] == max(pairs.values())
        for word in words:
            for i in range(len(word)):
                if word[i : i + 2] == [left, right]:
                    word[i : i + 2] = [left + right]
    assert [tokenizer.decode([i]) for i in tokenizer.encode(text)] == list(itertools.chain(*words))


def test_bpe_fits_the_same_every_time():
    assert BPE(vocab_size=300).fit(SAMPLE) == FITTED["bpe"]


def test_char_gives_one_symbol_to_each_known_character():
    assert len(FITTED["char"].encode("café 天下😀")) == 8


def test_char_says_that_it_spells_an_unseen_character_in_bytes():
    with pytest.warns(UserWarning, match="never saw in training as UTF-8 bytes"):
        assert FITTED["char"].encode("ß") == [0xC3, 0x9F]


def test_char_can_refuse_an_unseen_character_instead():
    tokenizer = Char(unseen="error").fit(["abba"])
    assert (tokenizer.size, tokenizer.encode("ba")) == (3, [1, 0])
    with pytest.raises(lmloom.LmloomError, match="never saw 'c'"):
        tokenizer.encode("abc")


@pytest.mark.parametrize("limit", [{"vocab_size": 5}, {"min_count": 2}])
def test_word_keeps_the_commonest_and_spells_the_rest_as_unknown(limit):
    tokenizer = Word(**limit).fit(["the dog\nthe  cat <unk>\nthe dog"])
    assert tokenizer.size == 5
    assert tokenizer.decode(tokenizer.encode("the\tcat \n dog <unk>")) == "the <unk>\ndog <unk>"


def test_a_word_model_counts_its_unknown_tokens_and_spaces_its_text():
    model = train(tiny(tokenizer="word", data={"documents": "line"}, train={"steps": 60}))
    assert model.evaluate({"text": "the yak barks loudly"})["unknown_tokens"] == 2
    assert model.generate("the dog", temperature=0).text == " barks"


@pytest.mark.slow
def test_word_gives_the_penn_treebanks_usual_vocabulary(public_data):
    data = {"train": public_data / "ptb/ptb.train.txt", "documents": "line", "validation": 0}
    model = lmloom.build(tiny(data=data, tokenizer="word", encoder={"layers": 1}))
    figures = model.evaluate(public_data / "ptb/ptb.valid.txt")
    assert (model.tokenizer.size, figures["tokens"]) == (10_000, 73_760)
    assert figures["perplexity"] == figures["word_perplexity"] == pytest.approx(10_000, rel=1e-4)


def test_a_spec_borrows_another_runs_tokenizer():
    lender = train(tiny(tokenizer={"type": "bpe", "vocab_size": 270}), "lender")
    spec = tiny("quite another text " * 9) | {"tokenizer": {"from": "lender"}}
    assert train(spec, "run").tokenizer == lmloom.load("run").tokenizer == lender.tokenizer
    with pytest.raises(lmloom.SpecError, match=r"tokenizer\.from: .*no other key"):
        lmloom.check(spec, overrides={"tokenizer.vocab_size": 300})


PIECES = [
    *"  \n\n\t\r'\"(.,_-1é語\xa0\x1c\u2028\udc80",
    "a",
    "the",
    "s",
    " the",
    "    ",
    " " * 63,
    "x" * 63,
]


@functools.cache
def trained_on_pieces(split):
    draw = random.Random(0).choices
    return lmloom.get("tokenizer", "bpe")(vocab_size=900, split=split).fit(
        ["".join(draw(PIECES, k=20_000))]
    )


@each_split
@settings(max_examples=500)
@given(text=st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_remembered_words_give_the_ids_of_one_encoding(split, text):
    bpe = trained_on_pieces(split)
    assert bpe._lexicon.ids(text) == bpe.encode(text)


def test_a_long_text_gets_the_ids_that_tiktoken_gives(monkeypatch):
    tiktoken = pytest.importorskip("tiktoken")
    monkeypatch.setattr("lmloom_tokenizers.bpe._MOST", 20_000)
    text = "".join(topics.values())
    bpe = lmloom.get("tokenizer", "bpe")(vocab_size=1000).fit([text])
    ranks = {spelling: rank for rank, spelling in enumerate(bpe.vocabulary)}
    peer = tiktoken.Encoding("peer", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={})
    assert bpe.encode(text) == peer.encode_ordinary(text)
    assert 0 < len(bpe._lexicon) < 10_000


@pytest.mark.filterwarnings("ignore:BPE ran out of pairs")
@pytest.mark.parametrize("character", " \na.7")
def test_bpe_learns_from_a_long_run_in_short_pieces(character):
    """Its trainer is quadratic in a piece's length, and an uncut run would end as one symbol."""
    text = character * 4096
    tokenizer = BPE(vocab_size=300).fit([text])
    assert max(map(len, tokenizer.vocabulary)) <= 128
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_words_that_spell_special_tokens_are_ordinary():
    text = "<|endoftext|> <s> </s> <eos> [MASK]"
    tokenizer = Word().fit([text])
    ids = tokenizer.encode(text)
    assert len({*ids} - {tokenizer.bos, tokenizer.eos, tokenizer.mask, tokenizer.unknown}) == 5
    assert tokenizer.decode(ids) == text
