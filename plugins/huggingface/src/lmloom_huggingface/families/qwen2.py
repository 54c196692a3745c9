from lmloom_huggingface.families.llama import LlamaLike
from lmloom_huggingface.family import Config
from lmloom_huggingface.options import Options


class Qwen2(LlamaLike):
    """Like Llama, with a bias on queries, keys and values, and perhaps a window in later layers."""

    model_type, class_name = "qwen2", "Qwen2"
    tokenizer_class, overrules_tokenizer_class = "Qwen2Tokenizer", True
    options = LlamaLike.options | {"encoder.attention.bias": "qkv"}
    settings = LlamaLike.settings | {"sliding_window": "encoder.attention.window"}
    defaults = LlamaLike.defaults | {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "intermediate_size": 22016,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "max_window_layers": 28,
    }
    mixed = True
    example = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}

    def slides(self, config: Config, layer: int) -> bool:
        return bool(layer >= config["max_window_layers"])

    def read(self, config: Config) -> Options:
        unused = {} if config["use_sliding_window"] else {"sliding_window": None}
        return super().read(config | unused)

    def write(self, options: Options) -> Config:
        config = super().write(options)
        return config | {"use_sliding_window": bool(config["sliding_window"])}
