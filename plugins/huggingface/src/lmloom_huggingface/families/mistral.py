from lmloom_huggingface.families.llama import LlamaLike


class Mistral(LlamaLike):
    """Like Llama, with a sliding window in every layer."""

    model_type, class_name, overrules_tokenizer_class = "mistral", "Mistral", True
    settings = LlamaLike.settings | {"sliding_window": "encoder.attention.window"}
    defaults = LlamaLike.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "intermediate_size": 14336,
        "sliding_window": 4096,
    }
    example = {"sliding_window": 5}
