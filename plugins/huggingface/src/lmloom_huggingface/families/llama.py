from lmloom_huggingface.families.heads import AT_THE_END, CAUSAL, tagger
from lmloom_huggingface.rotary import RotaryFamily


class LlamaLike(RotaryFamily):
    """Rotary positions, RMS norms, a gated feed-forward and no biases, under Llama's names."""

    options = RotaryFamily.options | {
        "encoder.norm.type": "rms",
        "encoder.norm_bias": False,
        "encoder.attention.bias": False,
        "encoder.feed_forward.gated": True,
        "encoder.feed_forward.bias": False,
    }
    settings = {
        "hidden_size": "encoder.width",
        "num_hidden_layers": "encoder.layers",
        "num_attention_heads": "encoder.heads",
        "num_key_value_heads": "encoder.attention.kv_heads",
        "head_dim": "encoder.attention.head_width",
        "max_position_embeddings": "model.context",
        "intermediate_size": "encoder.feed_forward.expansion",
        "hidden_act": "encoder.feed_forward.activation",
        "rms_norm_eps": "encoder.norm_eps",
    }
    defaults = {
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "intermediate_size": 11008,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": False,
    }

    prefix, layers = "model.", "layers"
    trunk = {"embedding": "embed_tokens", "encoder.norm": "norm"}
    layer = {
        "attention_norm": "input_layernorm",
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.output": "self_attn.o_proj",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.gate": "mlp.gate_proj",
        "feed_forward.up": "mlp.up_proj",
        "feed_forward.down": "mlp.down_proj",
    }
    heads = {"tokens": CAUSAL, "labels": AT_THE_END, "tags": tagger("score")}


class Llama(LlamaLike):
    """Rotary positions, which Llama 3.1 stretches, RMS norms and a gated feed-forward."""

    model_type, class_name = "llama", "Llama"
    settings = LlamaLike.settings | {
        "attention_bias": "encoder.attention.bias",
        "mlp_bias": "encoder.feed_forward.bias",
    }
