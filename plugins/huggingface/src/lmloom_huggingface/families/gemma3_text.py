import attrs

from lmloom_huggingface.families.heads import AT_THE_END, CAUSAL
from lmloom_huggingface.families.llama import LlamaLike
from lmloom_huggingface.family import Config
from lmloom_huggingface.options import SCALE, Options, by_layer, explicit
from lmloom_huggingface.rotary import FULL, SLIDING


class Gemma3(LlamaLike):
    """Sandwich norms with the gain 1 + w, and a window in five layers of every six."""

    model_type, class_name, tokenizer_class = "gemma3_text", "Gemma3", "GemmaTokenizer"
    options = LlamaLike.options | {
        "model.embedding.scaled": True,
        "encoder.norm.zero_centered": True,
        "encoder.norm_position": "sandwich",
        "encoder.attention.qk_norm": "head",
    }
    settings = {k: v for k, v in LlamaLike.settings.items() if k != "hidden_act"} | {
        "hidden_activation": "encoder.feed_forward.activation",
        "attention_bias": "encoder.attention.bias",
        "sliding_window": "encoder.attention.window",
    }
    defaults = LlamaLike.defaults | {
        "hidden_size": 2304,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "intermediate_size": 9216,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "tie_word_embeddings": True,
    }
    only = {
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    }
    bases, mixed = {FULL: "rope_theta", SLIDING: "rope_local_base_freq"}, True
    layer = LlamaLike.layer | {
        "attention_output_norm": "post_attention_layernorm",
        "feed_forward_norm": "pre_feedforward_layernorm",
        "feed_forward_output_norm": "post_feedforward_layernorm",
    }
    heads = {
        "tokens": CAUSAL,
        "labels": attrs.evolve(AT_THE_END, suffix="TextForSequenceClassification"),
    }
    example = {"sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 7}

    def slides(self, config: Config, layer: int) -> bool:
        return bool((layer + 1) % config["sliding_window_pattern"])

    def read(self, config: Config) -> Options:
        return super().read(config) | {SCALE: config["query_pre_attn_scalar"] ** -0.5}

    def write(self, options: Options) -> Config:
        config, scale = super().write(options), explicit(by_layer(options)[0])[SCALE]
        config["sliding_window"] = config["sliding_window"] or self.defaults["sliding_window"]
        return config | {"query_pre_attn_scalar": max(round(scale**-2), 1)}
