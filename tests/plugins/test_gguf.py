"""GGUF files. The oracle is the real llama.cpp, as `llama-server` on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import gguf
import pytest
import tokenizers
import tomli_w
import torch

import lmloom
from hub import CAUSAL, edit_json, load, public_model, save_random
from lmloom_huggingface import export
from support import next_log_probs, scrambled, sentences, tiny, train

TEXTS = [
    "o'clock 12345",
    "The dog's (big) BARK'S  café, naïve 天下 🙂!\r\n\n  the\towl   hoots 3.14 ",
    " the cat ▁ <|endoftext|> </s>",
]
LLAMA = {
    "tokenizer": {"type": "bpe", "vocab_size": 330, "split": "llama3"},
    "model": {"context": 64, "bias": False},
    "encoder": {
        "type": "transformer",
        "width": 32,
        "heads": 2,
        "norm": "rms",
        "attention": {"qk_norm": False},
        "feed_forward": {"gated": True, "activation": "silu"},
    },
}
CORPUS = sentences(50) + "\n".join(TEXTS[:2] * 5)


@contextlib.contextmanager
def llama_cpp(file):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **body):
        with opener.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), 60) as reply:
            return json.load(reply)

    options = f"--host 127.0.0.1 --port {port} -t 1 -c 256 -np 1 --no-warmup --offline"
    options += " -ctk f32 -ctv f32 -fa off"  # By default it rounds the keys and values.
    with open("llama.log", "w") as log:
        server = subprocess.Popen(
            ["llama-server", "-m", file, *options.split()], stdout=log, stderr=log
        )
    try:
        for _ in range(1200):
            assert server.poll() is None, Path("llama.log").read_text()[-2000:]
            with contextlib.suppress(OSError):
                ask("tokenize", content="")
                break
            time.sleep(0.05)
        yield ask
    finally:
        server.kill()
        server.wait()


def assert_same_ids(model, ask, texts=TEXTS):
    for text in texts:
        found = ask("tokenize", content=text, add_special=True, parse_special=False)["tokens"]
        assert found == [model.tokenizer.bos, *model.tokenizer.encode(text)], text


def assert_same_distribution(model, ask, length, tolerance=0.02):
    ids = [model.tokenizer.bos, *(40 + 7 * i % 50 for i in range(length - 1))]
    wanted = next_log_probs(model, ids)
    printable = [[i, 99] for i in model.tokenizer.encode("a")]  # The server wants valid text.
    reply = ask("completion", prompt=ids, n_predict=1, n_probs=20, logit_bias=printable)
    found = reply["completion_probabilities"][0]["top_logprobs"]
    assert [each["logprob"] for each in found] == pytest.approx(
        wanted[[each["id"] for each in found]].tolist(), abs=tolerance
    )


def test_a_model_trained_here_gives_the_same_ids_and_greedy_text():
    model = train(tiny(CORPUS, **LLAMA, train={"steps": 60}))
    with llama_cpp(export(model, "model.gguf")) as ask:
        assert_same_ids(model, ask)
        assert_same_distribution(model, ask, 40, tolerance=1e-3)
        ours = model.generate("the dog", max_tokens=20, temperature=0)
        assert (
            ask("completion", prompt="the dog", n_predict=20, temperature=0)["content"] == ours.text
        )


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 2, 3, 4], "long_factor": [5.0] * 4}
WHOLE = {"use_sliding_window": False, "sliding_window": None}
SETTINGS = {family: (family, {}) for family in CAUSAL} | {
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", WHOLE),
    "qwen3": ("qwen3", WHOLE | {"tie_word_embeddings": True}),
    "phi3": ("phi3", {"sliding_window": None}),
    "gemma3_text": (
        "gemma3_text",
        {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 12},
    ),
    "gpt_neox": ("gpt_neox", {"hidden_act": "gelu_new"}),
    "tied-neox": (
        "gpt_neox",
        {"hidden_act": "gelu_new", "tie_word_embeddings": True, "use_parallel_residual": False},
    ),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "yarn": ("llama", {"rope_scaling": YARN}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "longrope": (
        "phi3",
        {"sliding_window": None, "rope_scaling": LONGROPE, "original_max_position_embeddings": 32},
    ),
}


@pytest.mark.filterwarnings("ignore:llama.cpp may give other ids .* normal form C")
@pytest.mark.parametrize("name", SETTINGS)
def test_each_family_gives_the_same_distribution(name):
    family, settings = SETTINGS[name]
    save_random(family, **settings)
    with llama_cpp(export(model := load(), "model.gguf")) as ask:
        assert_same_ids(model, ask)
        assert_same_distribution(model, ask, 30)


def test_bytes_give_the_same_ids():
    model = scrambled(tiny(**LLAMA | {"tokenizer": {"type": "byte"}}))
    with llama_cpp(export(model, "model.gguf")) as ask:
        assert_same_ids(model, ask)


def test_sentencepiece_gives_the_same_ids():
    words = ["▁t", "he", "▁the", "▁o", "wl", "▁owl", "oo", "th", "the", "ow", "▁c", "at", "▁cat"]
    pieces = ["<s>", "<unk>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *words, *"▁acehlotw"]
    halves = [(word[:i], word[i:]) for word in words for i in range(1, len(word))]
    merges = [pair for pair in halves if {*pair} <= {*pieces}]
    save_random("llama", vocab_size=len(pieces))
    ids = {piece: i for i, piece in enumerate(pieces)}
    for kept in (merges[:2] + merges[3:], merges):
        engine = tokenizers.Tokenizer(
            tokenizers.models.BPE(ids, kept, unk_token="<unk>", byte_fallback=True)
        )
        engine.add_special_tokens(pieces[:3])
        engine.save("hub/tokenizer.json")
        edit_json("hub/tokenizer_config.json", tokenizer_class="LlamaTokenizer")
        if kept != merges:
            with pytest.raises(lmloom.LmloomError, match="cannot split text as the tokenizer"):
                export(load(), "model.gguf")
    with pytest.warns(UserWarning, match="to a text that starts with a space"):
        export(model := load(), "model.gguf")
    with llama_cpp("model.gguf") as ask:
        assert_same_ids(model, ask, [*TEXTS[:2], "the owl, the cat  hoots at thee"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the tokenizer of")
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_public_model_gives_the_same_ids_and_greedy_text(name):
    with llama_cpp(export(model := public_model(name), "model.gguf")) as ask:
        assert_same_ids(model, ask)
        ours = model.generate("Once upon a time", max_tokens=24, temperature=0)
        assert (
            ask("completion", prompt="Once upon a time", n_predict=24, temperature=0)["content"]
            == ours.text
        )


def test_the_command_writes_one_file_and_replaces_only_its_own(cli):
    (model := scrambled(tiny(CORPUS, **LLAMA))).save("run")
    assert cli("export", "run", "--to=out/a.GGUF", "--json") == [
        {"architecture": "llama", "file": "out/a.GGUF"}
    ]
    tensors = {each.name: each.data for each in gguf.GGUFReader("out/a.GGUF").tensors}
    assert torch.tensor(tensors["output.weight"]).equal(model.output_matrix)
    assert "--overwrite" in cli("export", "run", "--to=out/a.GGUF", status=2)
    cli("export", "run", "--to=out/a.GGUF", "--overwrite")
    for taken in ("input.txt", "run"):
        assert "is no GGUF file" in cli(
            "export", "run", f"--to={taken}", "--format=gguf", "--overwrite", status=2
        )
    cli("export", "run", "--to=out/b.gguf", "--format=transformers")
    assert {each.name: each.is_dir() for each in Path("out").iterdir()} == {
        "a.GGUF": False,
        "b.gguf": True,
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"tokenizer": {"type": "bpe", "vocab_size": 300}},
            'Train with tokenizer.split = "llama3"',
        ),
        ({"tokenizer": {"type": "word"}}, 'cannot split text as the tokenizer "word"'),
        ({"tokenizer": {"type": "char"}}, 'cannot split text as the tokenizer "char"'),
        (
            {"encoder": LLAMA["encoder"] | {"feed_forward": {"gated": True}}},
            '"silu", not "squared-relu"',
        ),
    ],
)
def test_check_says_what_stands_in_the_way(cli, changes, message):
    Path("spec.toml").write_text(tomli_w.dumps(tiny(CORPUS, **LLAMA | changes)))
    assert message in cli("export", "--check=spec.toml", "--format=gguf", status=2)
    assert message in cli("export", "--check=spec.toml")


def test_a_window_that_llama_cpp_lacks_becomes_the_context():
    save_random("mistral")
    with pytest.warns(UserWarning, match="the file's context is 5"):
        export(load(), "model.gguf")
    assert gguf.GGUFReader("model.gguf").fields["llama.context_length"].contents() == 5


def test_the_llama_preset_exports_when_it_has_a_budget(cli):
    spec = 'preset = "llama"\ndata.train = "input.txt"\ntokenizer.vocab_size = 270\n'
    Path("plain.toml").write_text(spec)
    Path("planned.toml").write_text(f'{spec}train.budget = "10s"')
    assert "cannot export as GGUF" in cli("export", "--check=plain.toml")
    assert cli("export", "--check=planned.toml", "--format=gguf", "--json") == [
        {"architecture": "llama"}
    ]
