from lmloom_huggingface.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    """Like Qwen2, with a norm on each head's queries and keys in place of their bias."""

    model_type, class_name, overrules_tokenizer_class = "qwen3", "Qwen3", False
    options = Qwen2.options | {"encoder.attention.qk_norm": "head"}
    settings = Qwen2.settings | {"attention_bias": "encoder.attention.bias"}
    defaults = Qwen2.defaults | {"head_dim": 128}
    example = Qwen2.example | {"head_dim": 12}
