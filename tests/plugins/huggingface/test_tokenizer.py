"""A folder's tokenizer, against AutoTokenizer on the same folder."""

from pathlib import Path

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, processors

import lmloom
from hub import (
    TEXTS,
    as_transformers_reads_it_today,
    edit_json,
    framed,
    load,
    public_model,
    save_random,
    trained_tokenizer,
)
from lmloom_huggingface import export

PROBES = [*TEXTS, " the  Dog's lmloom, LMLOOM xlmloomx 中文!! weft", "lmloom the owl e\u0301"]
SETTINGS = "tokenizer_config.json"


def assert_same_ids(folder="hub"):
    ours = lmloom.load_tokenizer(f"hf:{folder}")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for text in PROBES:
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    frame = theirs.encode("")
    assert frame == [ours.bos, ours.eos][: len(frame)]
    return ours, theirs


def save(family, *, bare=False, **files):
    """With spare rows for added tokens. A bare folder has no tokenizer.json."""
    save_random(family, vocab_size=320)
    if bare:
        Path("hub/tokenizer.json").unlink()
        trained_tokenizer(family).save_model("hub")
    for name, content in files.items():
        edit_json(f"hub/{name}.json", **content)


def decoder(**flags):
    return {"added_tokens_decoder": {"300": {"content": "lmloom", **flags}}}


ADDED = {"lmloom": 301, "weft": 300}


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    ("family", "files"),
    [
        *((family, {"added_tokens": ADDED}) for family in ("gpt2", "bert", "roberta")),
        ("gpt2", {"added_tokens": ADDED, "tokenizer_config": {"added_tokens_decoder": {}}}),
        (
            "gpt2",
            {"added_tokens": ADDED | {"<x>": 299}, "special_tokens_map": {"pad_token": "<x>"}},
        ),
        ("gpt2", {"tokenizer_config": decoder(lstrip=True, rstrip=True)}),
        ("gpt2", {"tokenizer_config": decoder(single_word=True)}),
        ("bert", {"tokenizer_config": decoder(normalized=False)}),
        ("gpt2", {"tokenizer_config": {"add_prefix_space": True}, "added_tokens": ADDED}),
        ("roberta", {"tokenizer_config": {"add_prefix_space": True}}),
        ("gpt2", {"tokenizer_config": {"pad_token": "o", "do_lower_case": True}}),
        ("gpt2", {"tokenizer_config": {"add_bos_token": True, "bos_token": "<mask>"}}),
        ("gpt2", {"tokenizer_config": {"tokenizer_class": "GPTNeoXTokenizerFast"}}),
        ("llama", {"tokenizer_config": {"tokenizer_class": "Qwen2Tokenizer"}}),
        ("gpt2", {"config": {"tokenizer_class": "BartTokenizer"}}),
        ("bert", {"tokenizer_config": {"do_lower_case": False}}),
        ("bert", {"tokenizer_config": {"strip_accents": False, "tokenize_chinese_chars": False}}),
        ("bert", {"tokenizer_config": {"never_split": ["Dog's"], "do_basic_tokenize": False}}),
        ("distilbert", {"special_tokens_map": {"unk_token": "[PAD]", "cls_token": "[MASK]"}}),
        ("roberta", {"special_tokens_map": {"sep_token": {"content": "<mask>"}}}),
    ],
    ids=str,
)
@as_transformers_reads_it_today
def test_settings_give_the_ids_that_transformers_gives(family, files, bare):
    save(family, bare=bare, **files)
    assert_same_ids()


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "LlamaTokenizer"])
def test_a_class_that_takes_the_file_as_it_is_ignores_add_prefix_space(name):
    save("llama", tokenizer_config={"tokenizer_class": name, "add_prefix_space": True})
    assert_same_ids()


@pytest.mark.parametrize(
    "settings",
    [{}, {"legacy": True}, {"add_prefix_space": False}, {"tokenizer_class": "CodeLlamaTokenizer"}],
    ids=str,
)
@as_transformers_reads_it_today
def test_llamas_classes_place_their_spaces_by_the_settings(settings):
    save("llama", tokenizer_config={"tokenizer_class": "LlamaTokenizerFast"} | decoder() | settings)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "▁t"]
    ids = {piece: number for number, piece in enumerate(pieces)}
    engine = tokenizers.Tokenizer(
        models.BPE(ids, [("▁", "t")], unk_token="<unk>", byte_fallback=True)
    )
    engine.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    engine.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    engine.save("hub/tokenizer.json")
    ours, _ = assert_same_ids()
    assert ours.decode(ours.encode(TEXTS[1])) == TEXTS[1]


@as_transformers_reads_it_today
def test_a_multilingual_vocabulary_on_a_bert():
    save("bert", tokenizer_config={"tokenizer_class": "XLMRobertaTokenizer"})
    letters = sorted(set("▁".join(PROBES)))
    pieces = [(piece, -1.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "▁the", *letters)]
    tokenizers.Tokenizer(models.Unigram(pieces, 3)).save("hub/tokenizer.json")
    assert_same_ids()


def test_a_step_that_the_class_leaves_out_is_refused_and_can_be_kept():
    save("gpt2")
    edit_json("hub/tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(lmloom.LmloomError, match="leaves out Lowercase"):
        lmloom.load("hf:hub")
    edit_json(f"hub/{SETTINGS}", tokenizer_class="TokenizersBackend")
    ours, _ = assert_same_ids()
    assert ours.encode("A") == ours.encode("a")


def test_a_word_that_also_pads_is_still_spelled():
    save("gpt2", tokenizer_config={"pad_token": "!"})
    tokenizer = load().tokenizer
    assert tokenizer.decode(tokenizer.encode("a!")) == "a!"


@as_transformers_reads_it_today
def test_the_mask_may_be_named_in_the_map_of_special_tokens():
    save("bert", bare=True, special_tokens_map={"mask_token": {"content": "<hole>"}})
    ours, theirs = assert_same_ids()
    assert ours.mask == theirs.mask_token_id


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, 'tokenizer_class, "BertJapaneseTokenizer"'),
        ({"auto_map": {"AutoTokenizer": ["mine.Tokenizer", None]}}, "auto_map"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files"),
        ({"added_tokens_decoder": {"first": 1}}, "damaged"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_honoured_are_named(settings, message):
    save("bert", tokenizer_config=settings)
    with pytest.raises(lmloom.LmloomError, match=message):
        load()


def test_an_added_token_needs_a_row_of_the_embedding():
    save_random("gpt2")
    edit_json("hub/added_tokens.json", lmloom=290)
    assert assert_same_ids()[0].size == 291
    model = load()
    assert model.score("the dog").log_prob < 0
    with pytest.raises(lmloom.LmloomError, match='"lmloom" has the id 290'):
        model.score("the lmloom")


@pytest.mark.parametrize("family", ["gpt2", "roberta"])
def test_an_export_keeps_the_settings_and_adds_the_bos(family):
    save(family, bare=True, added_tokens=ADDED, tokenizer_config={"add_prefix_space": True})
    ours = load()
    _, theirs = assert_same_ids(export(ours, "out"))
    assert [theirs.encode(text) for text in PROBES] == [framed(ours, text) for text in PROBES]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "dslim/bert-base-NER",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_public_models_open_in_silence_with_the_same_ids(name):
    public_model(name)
    assert_same_ids(name)
