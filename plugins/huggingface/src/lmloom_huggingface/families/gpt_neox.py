import attrs

from lmloom_huggingface.families.heads import AT_THE_END, CAUSAL, tagger
from lmloom_huggingface.rotary import FULL, RotaryFamily


class GPTNeoX(RotaryFamily):
    """Attention beside the feed-forward, and rotary positions in a part of each head."""

    model_type, class_name, tokenizer_class = "gpt_neox", "GPTNeoX", "GPTNeoXTokenizer"
    settings = {
        "hidden_size": "encoder.width",
        "num_hidden_layers": "encoder.layers",
        "num_attention_heads": "encoder.heads",
        "max_position_embeddings": "model.context",
        "intermediate_size": "encoder.feed_forward.expansion",
        "hidden_act": "encoder.feed_forward.activation",
        "layer_norm_eps": "encoder.norm_eps",
        "attention_bias": "encoder.attention.bias",
        "use_parallel_residual": "encoder.residual.type",
    }
    defaults = {
        "hidden_size": 6144,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "max_position_embeddings": 2048,
        "intermediate_size": 24576,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "attention_bias": True,
        "use_parallel_residual": True,
        "rotary_emb_base": 10_000.0,
        "rotary_pct": 0.25,
        "tie_word_embeddings": False,
    }
    spellings = {"use_parallel_residual": {True: "parallel", False: "sequential"}}
    ignored = ("is_decoder",)
    dropout, bases, fraction = "hidden_dropout", {FULL: "rotary_emb_base"}, "rotary_pct"

    prefix, layers, interleaved = "gpt_neox.", "layers", True
    trunk = {"embedding": "embed_in", "encoder.norm": "final_layer_norm"}
    layer = {
        "attention_norm": "input_layernorm",
        "attention.query": "attention.query_key_value",
        "attention.key": "attention.query_key_value",
        "attention.value": "attention.query_key_value",
        "attention.output": "attention.dense",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.dense_h_to_4h",
        "feed_forward.down": "mlp.dense_4h_to_h",
    }
    heads = {
        "tokens": attrs.evolve(CAUSAL, names={"head": "embed_out"}),
        "labels": AT_THE_END,
        "tags": tagger(),
    }
