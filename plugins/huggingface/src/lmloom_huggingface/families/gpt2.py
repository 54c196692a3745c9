import attrs

from lmloom_huggingface.families.heads import AT_THE_END, CAUSAL, tagger
from lmloom_huggingface.family import Family


class GPT2(Family):
    """Learned positions, layer norms and a bias on every map."""

    model_type, class_name, tokenizer_class = "gpt2", "GPT2", "GPT2Tokenizer"
    settings = {
        "n_embd": "encoder.width",
        "n_layer": "encoder.layers",
        "n_head": "encoder.heads",
        "n_positions": "model.context",
        "n_inner": "encoder.feed_forward.expansion",
        "activation_function": "encoder.feed_forward.activation",
        "layer_norm_epsilon": "encoder.norm_eps",
    }
    defaults = {
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "resid_pdrop": 0.1,
    }
    aliases = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    }
    only = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    dropout = "resid_pdrop"

    prefix, layers, transposed = "transformer.", "h", True
    trunk = {"embedding": "wte", "encoder.positions.table": "wpe", "encoder.norm": "ln_f"}
    layer = {
        "attention_norm": "ln_1",
        "attention.query": "attn.c_attn",
        "attention.key": "attn.c_attn",
        "attention.value": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "feed_forward.up": "mlp.c_fc",
        "feed_forward.down": "mlp.c_proj",
    }
    heads = {
        "tokens": attrs.evolve(CAUSAL, suffix="LMHeadModel"),
        "labels": AT_THE_END,
        "tags": tagger(),
    }
