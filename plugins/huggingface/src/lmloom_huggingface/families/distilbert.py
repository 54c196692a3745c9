from lmloom_huggingface.families.bert import Bert
from lmloom_huggingface.families.heads import at_the_start, masked, tagger


class DistilBert(Bert):
    """Like BERT, without segments, and under other names."""

    model_type, class_name = "distilbert", "DistilBert"
    options = Bert.options | {"encoder.norm_eps": 1e-12}
    settings = {
        "dim": "encoder.width",
        "n_layers": "encoder.layers",
        "n_heads": "encoder.heads",
        "max_position_embeddings": "model.context",
        "hidden_dim": "encoder.feed_forward.expansion",
        "activation": "encoder.feed_forward.activation",
    }
    defaults = {
        "dim": 768,
        "n_layers": 6,
        "n_heads": 12,
        "max_position_embeddings": 512,
        "hidden_dim": 3072,
        "activation": "gelu",
        "tie_word_embeddings": True,
        "dropout": 0.1,
    }
    aliases = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
    }
    only, dropout = {}, "dropout"

    prefix, layers = "distilbert.", "transformer.layer"
    layer = {
        "attention.query": "attention.q_lin",
        "attention.key": "attention.k_lin",
        "attention.value": "attention.v_lin",
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "feed_forward.up": "ffn.lin1",
        "feed_forward.down": "ffn.lin2",
        "feed_forward_norm": "output_layer_norm",
    }
    heads = {
        "tokens": masked(
            "vocab_transform", "vocab_layer_norm", "vocab_projector", activation="head.transform"
        ),
        "labels": at_the_start("relu", "pre_classifier"),
        "tags": tagger(),
    }
