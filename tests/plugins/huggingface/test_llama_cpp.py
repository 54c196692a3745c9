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
from chats import CHATML
from hub import OLDER, edit_json, load, public_model, save_random
from lmloom_huggingface import export
from support import next_log_probs, scrambled, sentences, tiny, train

TEXTS = [
    "o'clock 12345",
    "The dog's (big) BARK'S  café, naïve 天下 🙂!\r\n\n  the\towl   hoots 3.14 ",
    " the cat ▁ <|endoftext|> </s>",
]
LLAMA = {
    "data": {"held_out_copies": "keep"},  # Its rarer lines have to reach the tokenizer.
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
SETTINGS = {family: (family, {}) for family in OLDER} | {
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
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite-4": ("granitemoehybrid", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "yarn": ("llama", {"rope_scaling": YARN}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "longrope": (
        "phi3",
        {"sliding_window": None, "rope_scaling": LONGROPE, "original_max_position_embeddings": 32},
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_family_gives_the_same_distribution(name):
    family, settings = SETTINGS[name]
    save_random(family, **settings)
    with llama_cpp(
        export(model := load(), "model.gguf", approximate=family in ("qwen2", "qwen3", "gpt_neox"))
    ) as ask:
        assert_same_ids(model, ask)
        assert_same_distribution(model, ask, 30)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("smollm3", {"no_rope_layer_interval": 2}, "no positions in every fourth layer"),
        ("smollm3", {"mlp_bias": True}, "feed_forward.bias = false"),
        ("olmo3", {}, "it is a Olmo3ForCausalLM"),
        ("qwen3_next", {}, "it is a Qwen3NextForCausalLM"),
    ],
)
def test_layers_that_llama_cpp_would_run_otherwise_are_refused(family, settings, reason):
    save_random(family, **settings)
    with pytest.raises(lmloom.LmloomError, match=reason):
        export(load(), "model.gguf", approximate=True)


def test_bytes_give_the_same_ids():
    model = scrambled(tiny(**LLAMA | {"tokenizer": {"type": "byte"}}))
    with llama_cpp(export(model, "model.gguf")) as ask:
        assert_same_ids(model, ask)


def save_pieces(cls, *, added=(), incomplete=False):
    """A model with a SentencePiece vocabulary. `added` tokens may be among its pieces."""
    words = ["▁t", "he", "▁the", "▁o", "wl", "▁owl", "oo", "th", "the", "ow", "▁c", "at", "▁cat"]
    words = ["▁▁", *words]  # As in Gemma, spaces join first.
    pieces = ["<s>", "<unk>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *words, *"▁acehlotw"]
    halves = [(word[:i], word[i:]) for word in words for i in range(1, len(word))]
    merges = [pair for pair in halves if {*pair} <= {*pieces}]
    save_random("llama", vocab_size=len(pieces) + 8)
    ids = {piece: i for i, piece in enumerate(pieces)}
    kept = merges[:3] + merges[3 + incomplete :]
    engine = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, kept, unk_token="<unk>", byte_fallback=True)
    )
    engine.add_special_tokens(pieces[:3])
    engine.add_tokens([*added])
    engine.save("hub/tokenizer.json")
    edit_json("hub/tokenizer_config.json", tokenizer_class=cls)
    return engine


def test_sentencepiece_gives_the_same_ids():
    save_pieces("LlamaTokenizer", incomplete=True)
    with pytest.raises(lmloom.LmloomError, match="cannot split text as the tokenizer"):
        export(load(), "model.gguf", approximate=True)
    save_pieces("LlamaTokenizer")
    with pytest.raises(lmloom.LmloomError, match=r"--approximate.*\n.* starts with a space"):
        export(load(), "model.gguf")
    export(model := load(), "model.gguf", approximate=True)
    with llama_cpp("model.gguf") as ask:
        assert_same_ids(model, ask, [*TEXTS[:2], "the owl, the cat  hoots at thee"])


def test_a_run_of_spaces_that_is_an_added_token_is_spaces():
    engine = save_pieces("GemmaTokenizer", added=[tokenizers.AddedToken("▁▁", normalized=False)])
    with llama_cpp(export(model := load(), "model.gguf")) as ask:
        assert_same_ids(model, ask, ["the  owl"])
        assert ask("detokenize", tokens=[engine.token_to_id("▁▁")])["content"] == "  "


def fields_of(file):
    fields = gguf.GGUFReader(file).fields
    return {key.removeprefix("tokenizer.ggml."): each.contents() for key, each in fields.items()}


@pytest.mark.parametrize(
    ("ends", "eos", "ending", "expected"),
    [
        (["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], "<|eot_id|>", "<|eot_id|>", {}),
        (["<|endoftext|>", "<|x|>", "<|end|>"], "<|endoftext|>", "<|end|>", {"eom": "<|x|>"}),
        (["<|endoftext|>"], "<|endoftext|>", "<|over|>", {"eot": "<|over|>"}),
    ],
)
def test_end_tokens_keep_their_roles_and_each_stops_llama_cpp(ends, eos, ending, expected):
    names = [*dict.fromkeys([*ends, ending])]
    engine = save_pieces(
        "GemmaTokenizer", added=[tokenizers.AddedToken(n, special=True) for n in names]
    )
    edit_json("hub/config.json", eos_token_id=[*map(engine.token_to_id, ends)])
    edit_json("hub/generation_config.json", eos_token_id=[*map(engine.token_to_id, ends)])
    template = CHATML.replace("</s>", ending)
    edit_json("hub/tokenizer_config.json", eos_token=eos, chat_template=template)
    fields = fields_of(export(load(), "model.gguf"))
    found = {role: fields.get(f"{role}_token_id") for role in ("eos", "eot", "eom")}
    named = {role: engine.id_to_token(i) for role, i in found.items() if i is not None}
    assert named == {"eos": eos} | expected
    with llama_cpp("model.gguf") as ask:
        for symbol in map(engine.token_to_id, names):
            reply = ask("completion", prompt="the", n_predict=3, logit_bias=[[symbol, 99]])
            assert reply["stop_type"] == "eos"


@pytest.mark.parametrize(("file", "strips"), [("my-phi3.gguf", False), ("tuned.gguf", True)])
def test_the_files_name_does_not_decide_how_text_is_split(file, strips):
    end = tokenizers.AddedToken("<|end|>", special=True, rstrip=strips)
    engine = save_pieces(
        "GemmaTokenizer", added=[end, tokenizers.AddedToken("<|endoftext|>", special=True)]
    )
    tokenizer = (model := load()).tokenizer
    pieces = tokenizer.tokenize_around([engine.token_to_id("<|end|>"), "\nthe"])
    with llama_cpp(export(model, file)) as ask:
        found = ask("tokenize", content="<|end|>\nthe", parse_special=True)["tokens"]
    assert found == [*pieces[0], *pieces[1]]


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_a_narrow_model_keeps_its_width_and_its_penalty(dtype, name):
    save_random("llama").to(dtype).save_pretrained("hub")
    edit_json("hub/generation_config.json", repetition_penalty=1.5)
    export(model := load(), "model.gguf")
    tensors = gguf.GGUFReader("model.gguf").tensors
    assert {t.tensor_type.name for t in tensors if len(t.shape) > 1} == {name}
    with llama_cpp("model.gguf") as ask:
        assert_same_distribution(model, ask, 30, tolerance=0.05)
        reply = ask("completion", prompt="the", n_predict=1, logit_bias=[["a", 99]])
        assert reply["generation_settings"]["repeat_penalty"] == 1.5


@pytest.mark.slow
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


def test_a_window_that_llama_cpp_lacks_becomes_the_context_if_that_is_accepted(cli):
    save_random("mistral")
    assert "a context of 5 tokens" in cli("export", "hf:hub", "--to=model.gguf", status=2)
    assert not Path("model.gguf").exists()
    cli("export", "hf:hub", "--to=model.gguf", "--approximate")
    assert gguf.GGUFReader("model.gguf").fields["llama.context_length"].contents() == 5


def test_the_llama_preset_exports_with_a_budget_and_without(cli):
    spec = 'preset = "llama"\ndata.train = "input.txt"\ntokenizer.vocab_size = 270\n'
    Path("plain.toml").write_text(spec)
    Path("planned.toml").write_text(f'{spec}train.budget = "10s"')
    for name in ("plain", "planned"):
        found = cli("export", f"--check={name}.toml", "--format=gguf", "--json")
        assert found == [{"architecture": "llama"}]
