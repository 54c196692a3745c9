"""Exports, as transformers sees them."""

import json
from pathlib import Path

import pytest
import tomli_w
import torch
import transformers

import lmloom
from hub import FAMILIES, TEXTS, assert_same_outputs, auto, framed, save_random
from lmloom_huggingface.exporting import architecture, export
from support import scrambled, sentences, tiny, train

PLAIN = {"type": "transformer", "width": 16, "heads": 2, "attention": {"qk_norm": False}}
GPT2 = {"model": {"context": 64, "bias": False}, "encoder": PLAIN | {"positions": "learned"}}
NORMED = {"qk_norm": "head"}
LLAMA = PLAIN | {"norm": "rms", "feed_forward": {"gated": True}}
BERT = {
    "model": {"context": 64, "bias": False},
    "encoder": GPT2["encoder"]
    | {
        "direction": "bidirectional",
        "norm_position": "post",
        "feed_forward": {"activation": "relu"},
    },
    "head": {"transform": "relu", "norm": True},
    "objective": "mlm",
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tie", [False, True])
def test_a_model_goes_back_as_it_came(family, tie):
    original = save_random(family, tie_word_embeddings=tie)
    ours = lmloom.load("hf:hub", device="cpu")
    export(ours, "out")
    theirs, report = auto(ours.spec.objective.masked).from_pretrained(
        "out", output_loading_info=True
    )
    assert type(theirs) is type(original)
    assert not any(report.values())
    assert_same_outputs(ours, theirs)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.encode(TEXTS[1]) == framed(ours, TEXTS[1])
    assert lmloom.load("hf:out", device="cpu").score(TEXTS) == ours.score(TEXTS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_keeps_its_precision_unless_a_value_would_change(dtype):
    save_random("llama").to(dtype).save_pretrained("hub")
    ours = lmloom.load("hf:hub", device="cpu")
    assert auto(False).from_pretrained(export(ours, "out")).dtype == dtype
    sizes = [Path(folder, "model.safetensors").stat().st_size for folder in ("hub", "out")]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)
    ours.output_matrix.data[0, 0] += 1e-6
    theirs = auto(False).from_pretrained(export(ours, "out", overwrite=True))
    assert theirs.lm_head.weight.equal(ours.output_matrix)


def test_an_encoder_without_a_head_exports_as_one():
    save_random("bert", cls=transformers.AutoModel)
    ours = lmloom.load("hf:hub", device="cpu")
    assert architecture(ours) == "BertModel"
    assert_same_outputs(ours, transformers.AutoModel.from_pretrained(export(ours, "out")))


@pytest.mark.filterwarnings("ignore:the char tokenizer", "ignore:BPE ran out")
@pytest.mark.parametrize(
    "tables",
    [
        *(GPT2 | {"tokenizer": name} for name in ("bpe", "byte", "char", "word")),
        GPT2 | {"encoder": PLAIN | {"positions": "sinusoidal"}, "regularizer": ["dropout"]},
        GPT2 | {"model": {"context": 64, "bias": False, "tie": True}},
        GPT2 | {"encoder": LLAMA},
        GPT2 | {"encoder": PLAIN},
        GPT2 | {"encoder": PLAIN | {"positions": {"type": "yarn", "base": 50, "factor": 2}}},
        GPT2 | {"encoder": LLAMA | {"attention": {"qk_norm": False, "bias": "qkv"}}},
        GPT2 | {"encoder": LLAMA | {"attention": {"qk_norm": False, "window": 3}}},
        GPT2 | {"encoder": LLAMA | {"attention": [NORMED | {"window": 3}, NORMED]}},
        BERT,
        BERT | {"model": {"context": 64, "tie": True}, "tokenizer": "word"},
    ],
    ids=lambda tables: str(tables.get("tokenizer", "")),
)
def test_a_model_of_ours_gives_the_same_ids_and_probabilities_there(tables):
    text = sentences(50) + "café <|endoftext|> [MASK]\n" * 9 + sentences(9)
    ours = scrambled(tiny(text, data={"document_separator": ""}, **tables))
    folder, masked = export(ours, "out"), ours.spec.objective.masked
    theirs, report = auto(masked).from_pretrained(folder, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert not any(report.values())
    assert_same_outputs(ours, theirs)
    assert [tokenizer.encode(text) for text in TEXTS] == [framed(ours, text) for text in TEXTS]
    assert tokenizer.decode(tokenizer.encode("the café"), skip_special_tokens=True) == "the café"
    back = lmloom.load("hf:out", device="cpu")
    assert float(back.score(TEXTS[0])) == pytest.approx(float(ours.score(TEXTS[0])), abs=1e-3)
    assert tokenizer.mask_token_id == (ours.tokenizer.mask if masked else None)


@pytest.mark.filterwarnings("ignore:BPE ran out")
def test_the_llama_preset_trains_exports_and_stops_at_the_same_eos():
    data = {"train": {"text": sentences(300)}, "documents": "line", "stream": False}
    ours = train({"preset": "llama", "data": data, "train": {"steps": 40, "device": "cpu"}})
    theirs = auto(False).from_pretrained(export(ours, "out"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    with torch.no_grad():
        ids = theirs.generate(**tokenizer("the owl", return_tensors="pt"), max_new_tokens=30)[0]
    assert type(theirs).__name__ == "LlamaForCausalLM"
    assert tokenizer.decode(ids) == "<|endoftext|>the owl hoots<|endoftext|>"
    assert ours.generate("the owl", temperature=0).text == " hoots"


@pytest.mark.parametrize(
    ("overrides", "needs"),
    [
        ({"encoder": "lstm"}, 'encoder.type = "transformer", not "lstm"'),
        ({"projection": "sparsemax"}, 'projection.type = "softmax", not "sparsemax"'),
        ({"projection.temperature": 2}, "projection.temperature = 1.0, not 2.0"),
        ({"model.bias": True}, "model.bias = false, not true"),
        ({"encoder.attention.qk_norm": True}, "encoder.attention.qk_norm = false, not true"),
        ({"encoder.attention.kv_heads": 1}, "no encoder.attention.kv_heads, not 1"),
        ({"encoder.positions": "alibi"}, 'encoder.positions.type = "learned", not "alibi"'),
        ({"encoder.attention.window": 4}, "no encoder.attention.window, not 4"),
        ({"encoder.attention.scale": 2}, "no encoder.attention.scale, not 2"),
        ({"encoder.attention.mods": ["sinks"]}, 'mods = [], not [{"type": "sinks"}]'),
        ({"encoder.residual": "parallel"}, 'residual.type = "sequential", not "parallel"'),
        ({"encoder.input_norm": True}, "encoder.input_norm = false, not true"),
        ({"model.embedding": {"type": "learned", "scaled": True}}, "scaled = false, not true"),
        ({"encoder.feed_forward": [{}, {"expansion": 2}]}, "expansion = 3.0, not [3.0, 2.0]"),
        ({"head.transform": "tanh"}, 'head.transform = "none", not "tanh"'),
        ({"regularizer": ["layer-norm"]}, 'no regularizer[0], as "layer-norm" is part of the'),
    ],
    ids=str,
)
def test_what_stands_in_the_way_is_named_and_nothing_else(overrides, needs):
    with pytest.raises(lmloom.LmloomError) as raised:
        export(lmloom.build(tiny(**GPT2), overrides=overrides), "out")
    (line,) = str(raised.value).splitlines()[1:]
    assert needs in line
    assert not Path("out").exists()


def test_the_command_checks_before_training_and_spares_other_files(cli):
    assert "model.bias = false" in cli("export", "--check", "model.toml", status=2)
    Path("fit.toml").write_text(tomli_w.dumps({"extends": "model.toml", **GPT2}))
    assert cli("export", "--check", "fit.toml", "--json") == [{"architecture": "GPT2LMHeadModel"}]
    cli("train", "fit.toml", "--out", "run")
    cli("export", "run", "--to", "out")
    assert "--overwrite" in cli("export", "run", "--to", "out", status=2)
    assert "other files" in cli("export", "run", "--to", "run", "--overwrite", status=2)
    assert "give either" in cli("export", "run", status=2)
    cli("export", "run", "--to", "out", "--overwrite")
    assert json.loads(Path("out/config.json").read_text())["eos_token_id"] == 256
    ours, theirs = (cli("score", name, "a cat", "--json")[0] for name in ("run", "hf:out"))
    assert theirs == pytest.approx(ours)
