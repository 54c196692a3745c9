"""The families with experts, multipliers or layers of several kinds, against transformers."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import lmloom
from hub import (
    RECENT,
    TEXTS,
    as_transformers_reads_it_today,
    assert_same_greedy_text,
    assert_same_outputs,
    edit_json,
    framed,
    load,
    public_model,
    save_random,
)
from lmloom_huggingface import export
from support import scrambled, sentences, slow_except, tiny, train

pytestmark = as_transformers_reads_it_today

LONG = [TEXTS[0], 2 * TEXTS[1], TEXTS[2]]
YARN = {"factor": 4, "original_max_position_embeddings": 16, "beta_fast": 32, "beta_slow": 1}
SLIDING, FULL = "sliding_attention", "full_attention"
ROUNDING = {"qwen3_next": 1e-3}  # On some weights, either is nearly that far from float64.

# Keys as the published models spell them. `rope_parameters` and `layer_types` are removed first.
PUBLISHED = {
    "smollm3": {
        "no_rope_layers": [1, 1, 1, 0],
        "layer_types": [FULL] * 4,
        "rope_theta": 50.0,
        "max_window_layers": 28,
        "pretraining_tp": 2,
    },
    "olmo3": {
        "layer_types": [SLIDING] * 3 + [FULL],
        "rope_theta": 500000,
        "rope_scaling": YARN | {"rope_type": "yarn", "attention_factor": 1.2079},
    },
    "granite": {"rope_theta": 70.0, "rope_scaling": None},
    "granitemoehybrid": {
        "layer_types": ["attention"] * 4,
        "rope_theta": 70,
        "init_method": "mup",
        "normalization_function": "rmsnorm",
    },
    "qwen3_moe": {
        "num_experts": 12,
        "norm_topk_prob": True,
        "rope_theta": 70.0,
        "max_window_layers": 4,
    },
    "lfm2": {
        "block_ff_dim": 40,
        "rope_theta": 70.0,
        "tie_embedding": True,
        "num_heads": 4,
        **dict.fromkeys(("block_dim", "conv_dim", "conv_dim_out"), 32),
        **dict.fromkeys(("block_use_swiglu", "use_pos_enc", "conv_use_xavier_init"), True),
        "block_norm_eps": 1e-5,
        "block_mlp_init_scale": 1.0,
    },
    "qwen3_next": {
        "full_attention_interval": 4,
        "partial_rotary_factor": 0.25,
        "rope_theta": 70,
        "use_sliding_window": False,
    },
    "deepseek_v3": {
        "rope_theta": 70,
        "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "aux_loss_alpha": 0.001,
        "seq_aux": True,
        **dict.fromkeys(("ep_size", "moe_layer_freq", "num_nextn_predict_layers"), 1),
    },
}


def theirs_in(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype="float32", trust_remote_code=False
    )
    assert not any(report.values())
    return model


def assert_same(ours, theirs, tolerance=1e-4):
    assert len(framed(ours, LONG[1])) > 32  # a chunk of the delta rule
    assert_same_outputs(ours, theirs, tolerance, LONG)
    assert_same_greedy_text(ours, theirs)


def tuned(**tables):
    spec = {"model": {"from": "hf:hub"}, "data": {"train": {"text": sentences(100)}}} | tables
    train(spec, "run", overrides={"train.steps": 3})
    return lmloom.load("run", device="cpu")


def edit_tensors(edit):
    path = "hub/model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load_file(path)), path, {"format": "pt"})


@pytest.mark.parametrize("family", slow_except(RECENT, "granite"))
def test_a_published_config_opens_and_goes_back_with_a_merged_lora(family):
    save_random(family)
    config = json.loads(Path("hub/config.json").read_text())
    dropped = ("rope_parameters", "layer_types", "num_local_experts" * (family == "qwen3_moe"))
    kept = {key: value for key, value in config.items() if key not in dropped}
    Path("hub/config.json").write_text(json.dumps(kept | PUBLISHED[family]))
    opened, original = load(), theirs_in("hub")
    assert_same(opened, original)
    ours = tuned(adapter=[{"type": "lora", "rank": 2}])
    assert ours.score(TEXTS[0]) != opened.score(TEXTS[0])
    theirs = theirs_in(export(ours, "out"))
    assert type(theirs) is type(original)
    assert_same(ours, theirs)


MOONLIGHT = {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2}
MOONLIGHT |= {"rms_norm_eps": 1e-2, "routed_scaling_factor": 2.446}
TWO_BASES = {
    kind: {"rope_type": "default", "rope_theta": 9.0 * len(kind)} for kind in (FULL, SLIDING)
}
STRETCHED = YARN | {"rope_type": "yarn", "factor": 4.0, "beta_fast": 32.0, "beta_slow": 1.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smollm3", {"use_sliding_window": True, "sliding_window": 5, "no_rope_layer_interval": 2}),
        ("smollm3", {"no_rope_layers": [0, 1, 0, 0], "rope_parameters": STRETCHED}),
        ("smollm3", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("olmo3", {"rope_parameters": TWO_BASES, "layer_types": [FULL, SLIDING] * 2}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5, "hidden_act": "gelu"}),
        ("qwen3_moe", {"norm_topk_prob": True, "num_experts_per_tok": 1}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
        ("lfm2", {"layer_types": [FULL, "conv", "conv", FULL], "block_ffn_dim_multiplier": 1.7}),
        ("qwen3_next", {"attention_bias": True, "mlp_only_layers": [0], "norm_topk_prob": False}),
        ("qwen3_next", {"linear_num_key_heads": 4, "shared_expert_intermediate_size": 20}),
        ("qwen3_next", {"full_attention_interval": 2, "rope_parameters": STRETCHED}),
        ("deepseek_v3", MOONLIGHT),
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True}),
        ("deepseek_v3", {"first_k_dense_replace": 0, "norm_topk_prob": False}),
        ("deepseek_v3", {"rope_parameters": STRETCHED | {"mscale": 0.5, "mscale_all_dim": 0.707}}),
        ("deepseek_v3", {"rope_parameters": STRETCHED | {"mscale_all_dim": 0.707}}),
        ("deepseek_v3", {"rope_parameters": STRETCHED, "first_k_dense_replace": 4}),
    ],
    ids=str,
)
def test_a_variant_agrees_when_opened_and_again_when_trained_and_exported(family, settings):
    original = save_random(family, **json.loads(json.dumps(settings)))
    assert_same(load(), original)
    ours = tuned()
    theirs = theirs_in(export(ours, "out"))
    assert type(theirs) is type(original)
    assert_same(ours, theirs, ROUNDING.get(family, 1e-4))
    assert load("out").score(TEXTS) == ours.score(TEXTS)


def adapted(**lora):
    return scrambled(
        {"model": {"from": "hf:hub"}, "adapter": [{"type": "lora", "rank": 2, "alpha": 1} | lora]}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, []) for family in RECENT),
        ("deepseek_v3", ["attention.*", "shared.*", "0.feed_forward.up"]),
        ("qwen3_moe", ["2.feed_forward.*"]),
    ],
    ids=str,
)
def test_peft_gives_the_adapted_model(family, targets):
    peft = pytest.importorskip("peft", "0.22")
    original, ours = save_random(family), adapted(targets=targets)
    assert ours.score(TEXTS[0]) != load().score(TEXTS[0])
    folder = export(ours, "out", format="peft")
    theirs = peft.PeftModel.from_pretrained(original, str(folder)).eval()
    assert_same_outputs(ours, theirs, ROUNDING.get(family, 1e-4))


@pytest.mark.parametrize("lora", [{"targets": ["up"]}, {"targets": ["3.down"]}, {"dropout": 0.1}])
def test_a_lora_that_peft_cannot_put_on_fused_experts_is_refused(lora):
    save_random("qwen3_moe", num_hidden_layers=1)
    with pytest.raises(lmloom.LmloomError, match="fuses the experts of layer 0"):
        export(adapted(**lora), "out", format="peft")


@as_transformers_reads_it_today
def test_one_rotation_for_all_layers_opens_unless_it_is_stretched():
    plain = {"rope_type": "default", "rope_theta": 1e4}
    original = save_random("olmo3", rope_parameters={FULL: {**plain}, SLIDING: {**plain}})
    edit_json("hub/config.json", rope_parameters=plain)
    assert_same_outputs(load(), original)
    stretched = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
    edit_json("hub/config.json", rope_parameters=stretched)
    with pytest.raises(lmloom.LmloomError, match="rope_parameters"):
        load()


def test_experts_open_fused_or_apart_but_not_both():
    original = save_random("qwen3_moe", num_hidden_layers=1)
    apart = safetensors.torch.load_file("hub/model.safetensors")
    fused = dict(original.state_dict())
    assert "model.layers.0.mlp.experts.11.up_proj.weight" in apart.keys() - fused.keys()
    edit_tensors(lambda _: fused)
    assert_same_outputs(load(), original)
    edit_tensors(lambda _: fused | apart)
    with pytest.raises(lmloom.LmloomError, match=r"have both .*experts"):
        load()
    down = "model.layers.0.mlp.experts.down_proj"
    edit_tensors(lambda _: fused | {down: torch.cat([fused[down], fused[down][:1]])})
    with pytest.raises(lmloom.LmloomError, match=r"down_proj, which config\.json has no use for"):
        load()


@pytest.mark.parametrize(
    ("family", "unused", "stray"),
    [
        ("qwen3_next", "mtp.fc.weight", "model.fc.weight"),
        ("deepseek_v3", "model.layers.4.eh_proj.weight", "model.layers.5.eh_proj.weight"),
    ],
)
def test_only_the_heads_for_further_tokens_are_passed_over(family, unused, stray):
    original = save_random(family)
    edit_tensors(lambda tensors: tensors | {unused: torch.ones(2, 2)})
    assert_same_outputs(load(), original)
    edit_tensors(lambda tensors: tensors | {stray: torch.ones(2, 2)})
    with pytest.raises(lmloom.LmloomError, match=stray):
        load()


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deepseek_v3", "quantization_config", {"quant_method": "fp8"}),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("qwen3_next", "hidden_act", "gelu"),
        ("qwen3_next", "layer_types", [SLIDING] * 4),
        ("lfm2", "block_use_swiglu", False),
        ("smollm3", "no_rope_layers", [1]),
        ("granitemoehybrid", "layer_types", ["mamba"] * 4),
        ("granitemoehybrid", "num_local_experts", 4),
        ("granitemoehybrid", "position_embedding_type", "nope"),
        ("granite", "num_local_experts", 4),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(family, key, value):
    save_random(family)
    edit_json("hub/config.json", **{key: value})
    with pytest.raises(lmloom.LmloomError, match=f"sets {key} = "):
        load()


def test_an_older_base_that_transformers_gives_to_only_some_layers_is_refused():
    save_random("olmo3")
    edit_json("hub/config.json", rope_parameters=None, rope_theta=70.0)
    with pytest.raises(lmloom.LmloomError, match="sets rope_theta = 70"):
        load()


@pytest.mark.slow
def test_training_moves_the_routers_bias_only_if_the_spec_says_so():
    def bias(model):
        return model.state_dict()["encoder.layers.1.feed_forward.router.bias"]

    save_random("deepseek_v3", first_k_dense_replace=0)
    assert bias(tuned()).equal(bias(load()))
    spec = {"model": {"from": "hf:hub"}, "data": {"train": {"text": sentences(100)}}}
    asked = train(spec, overrides={"train.steps": 3, "encoder.feed_forward.balance_rate": 0.001})
    assert not bias(asked).equal(bias(load()))
    assert_same_outputs(asked, theirs_in(export(asked, "out")))


@pytest.mark.parametrize("asked", [False, True])
def test_the_penalty_on_uneven_loads_is_that_of_transformers(asked):
    """On one text and in one layer, where the two count the same visits."""
    theirs = save_random(
        "qwen3_moe", num_hidden_layers=1, output_router_logits=asked, router_aux_loss_coef=0.5
    )
    ours = load()
    ids = torch.tensor([framed(ours, TEXTS[1])])
    batch = lmloom.Batch(ids=ids, targets=ids)
    penalty = ours.train()(batch).mean - ours.eval()(batch).mean
    expected = 0.5 * theirs(ids).aux_loss.item() if asked else 0
    assert penalty.item() == pytest.approx(expected, abs=1e-5)


SWIGLU = {"gated": True, "activation": "silu"}
MOE = SWIGLU | {"type": "moe", "experts": 6}
SOFTMAX = MOE | {"routing": "softmax", "balance": "loss"}
PLAIN, NORMED = {"qk_norm": False}, {"qk_norm": "head"}
ENCODERS = {
    "SmolLM3": {"positions": ["rotary", "none"], "attention": PLAIN},
    "Olmo3": {
        "norm_position": "output",
        "attention": [{"qk_norm": "whole", "window": 5}, {"qk_norm": "whole"}],
    },
    "Granite": {"attention": PLAIN, "output_multiplier": 0.3, "residual_multiplier": 0.7},
    "Qwen3Moe": {"attention": NORMED, "feed_forward": SOFTMAX | {"shared": 0}},
    "Lfm2": {"attention": ["short-conv", NORMED]},
    "Qwen3Next": {
        "norm": {"type": "rms", "zero_centered": True},
        "attention": ["gated-deltanet", NORMED | {"gate": True}],
        "feed_forward": SOFTMAX | {"shared_gate": True},
    },
    "DeepseekV3": {"attention": "latent", "norm_eps": 1e-6, "feed_forward": [SWIGLU, MOE]},
}


def from_a_spec(**encoder):
    usual = {"type": "transformer", "width": 32, "heads": 2, "layers": 2, "norm": "rms"}
    encoder = usual | {"feed_forward": SWIGLU} | encoder
    return scrambled(
        tiny(tokenizer={"type": "byte"}, model={"bias": False, "context": 96}, encoder=encoder)
    )


@pytest.mark.parametrize("name", slow_except(ENCODERS, "Lfm2", "Qwen3Next", "DeepseekV3"))
def test_a_spec_whose_parts_fit_a_family_exports_to_it(name):
    ours = from_a_spec(**ENCODERS[name])
    theirs = theirs_in(export(ours, "out"))
    assert type(theirs).__name__ == f"{name}ForCausalLM"
    assert_same_outputs(ours, theirs, texts=LONG)


def test_a_list_that_ends_as_it_begins_repeats_whole():
    window = NORMED | {"window": 5}
    ours = from_a_spec(layers=6, attention=[window, NORMED, window])
    theirs = theirs_in(export(ours, "out"))
    assert theirs.config.layer_types == [SLIDING, FULL, SLIDING] * 2
    assert_same_outputs(ours, theirs)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("Lfm2", {"residual_multiplier": 0.5}, "residual_multiplier = 1.0, not 0.5"),
        ("Qwen3Moe", {"feed_forward": SOFTMAX}, "shared = 0, not 1"),
        ("Qwen3Moe", {"feed_forward": SOFTMAX | {"shared": 0, "balance": "bias"}}, 'not "bias"'),
        ("DeepseekV3", {"feed_forward": [MOE, SWIGLU]}, r'type = \["mlp", "moe"\]'),
        ("DeepseekV3", {"feed_forward": MOE | {"shared": 0}}, "a shared expert"),
        ("DeepseekV3", {"attention": {"type": "latent", "scale": 0.1}}, "scale = 0.25, not 0.1"),
        ("DeepseekV3", {"norm_eps": 1e-3}, "attention.norm_eps = 1e-06"),
    ],
)
def test_a_spec_that_nearly_fits_is_refused_with_the_difference(name, change, reason):
    with pytest.raises(lmloom.LmloomError, match=rf"(?s)nearest, {name}, needs:.*{reason}"):
        export(from_a_spec(**ENCODERS[name] | change), "out")


def test_granite_without_a_head_is_refused_as_its_outputs_would_differ():
    save_random("granite")
    headless = lmloom.build({"model": {"from": "hf:hub"}, "head": {"type": "none"}})
    with pytest.raises(lmloom.LmloomError, match="output_multiplier = 1"):
        export(headless, "out")


@pytest.mark.slow
def test_the_real_granite_agrees():
    name, text = "ibm-granite/granite-4.0-350m", "The capital of France is"
    ours, theirs = public_model(name), theirs_in(name)
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(TEXTS[1])
    assert ours.tokenizer.encode(TEXTS[1]) == ids
    assert_same_outputs(ours, theirs, 1e-3, [text])
    assert_same_greedy_text(ours, theirs)
