from lmloom_huggingface.families.llama import LlamaLike


class Phi3(LlamaLike):
    """Like Mistral, with stacked matrices. LongRoPE opens at the context it was trained with."""

    model_type, class_name, overrules_tokenizer_class = "phi3", "Phi3", True
    settings = LlamaLike.settings | {"sliding_window": "encoder.attention.window"}
    defaults = LlamaLike.defaults | {
        "hidden_size": 3072,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "intermediate_size": 8192,
        "rms_norm_eps": 1e-5,
    }
    ignored = ("auto_map",)  # It names code from before transformers had its own.
    dropout, fraction = "resid_pdrop", "partial_rotary_factor"
    rope_types = {"default": "default"} | dict.fromkeys(("longrope", "su", "yarn"), "longrope")
    layer = LlamaLike.layer | {
        "attention.query": "self_attn.qkv_proj",
        "attention.key": "self_attn.qkv_proj",
        "attention.value": "self_attn.qkv_proj",
        "feed_forward.gate": "mlp.gate_up_proj",
        "feed_forward.up": "mlp.gate_up_proj",
    }
    example = {"sliding_window": 5, "partial_rotary_factor": 0.5}
