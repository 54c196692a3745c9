from lmloom_huggingface.families.heads import AT_THE_END, CAUSAL
from lmloom_huggingface.families.llama import LlamaLike


class Olmo2(LlamaLike):
    """Like Llama, with the norms on what each block adds, and on the queries and keys."""

    model_type, class_name, overrules_tokenizer_class = "olmo2", "Olmo2", True
    options = LlamaLike.options | {
        "encoder.norm_position": "output",
        "encoder.attention.qk_norm": "whole",
    }
    settings = LlamaLike.settings | {"attention_bias": "encoder.attention.bias"}
    defaults = LlamaLike.defaults | {"rms_norm_eps": 1e-5}
    layer = {ours: theirs for ours, theirs in LlamaLike.layer.items() if "." in ours} | {
        "attention_output_norm": "post_attention_layernorm",
        "feed_forward_output_norm": "post_feedforward_layernorm",
    }
    heads = {"tokens": CAUSAL, "labels": AT_THE_END}
