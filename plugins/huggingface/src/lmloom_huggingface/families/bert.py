from lmloom_huggingface.families.heads import at_the_start, masked, tagger
from lmloom_huggingface.family import Family


class Bert(Family):
    """Reads both ways, with learned positions and segments, and a norm after each sum."""

    model_type, class_name, tokenizer_class = "bert", "Bert", "BertTokenizer"
    options = Family.options | {
        "encoder.direction": "bidirectional",
        "encoder.norm_position": "post",
    }
    settings = {
        "hidden_size": "encoder.width",
        "num_hidden_layers": "encoder.layers",
        "num_attention_heads": "encoder.heads",
        "max_position_embeddings": "model.context",
        "type_vocab_size": "encoder.segments",
        "intermediate_size": "encoder.feed_forward.expansion",
        "hidden_act": "encoder.feed_forward.activation",
        "layer_norm_eps": "encoder.norm_eps",
    }
    defaults = {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "tie_word_embeddings": True,
        "hidden_dropout_prob": 0.1,
    }
    only = {"position_embedding_type": "absolute", "is_decoder": False}
    dropout = "hidden_dropout_prob"

    prefix, layers = "bert.", "encoder.layer"
    trunk = {
        "embedding": "embeddings.word_embeddings",
        "encoder.positions.table": "embeddings.position_embeddings",
        "encoder.segments": "embeddings.token_type_embeddings",
        "encoder.norm": "embeddings.LayerNorm",
    }
    layer = {
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward.up": "intermediate.dense",
        "feed_forward.down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    }
    heads = {
        "tokens": masked(
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.decoder",
            "cls.predictions.bias",
            hidden_act="head.transform",
            layer_norm_eps="head.norm_eps",
        ),
        "labels": at_the_start("tanh", "bert.pooler.dense"),
        "tags": tagger(),
    }
