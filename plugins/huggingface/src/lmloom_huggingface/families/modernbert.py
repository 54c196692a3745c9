from lmloom_huggingface.families.heads import CLASSIFIER, TAGGER, TIED
from lmloom_huggingface.family import Config, FamilyHead
from lmloom_huggingface.options import Options, period_of
from lmloom_huggingface.rotary import FULL, SLIDING, RotaryFamily


def _head(suffix: str, output: str, **settings: str) -> FamilyHead:
    names = {"head.transform.linear": "head.dense", "head.transform.norm": "head.norm"}
    settings |= {
        "classifier_activation": "head.transform",
        "classifier_bias": "head.transform_bias",
        "norm_eps": "head.norm_eps",
        "norm_bias": "head.norm_bias",
    }
    return FamilyHead(suffix, names | {"head": output}, {"head.norm": True}, settings)


class ModernBert(RotaryFamily):
    """Reads both ways, with rotary positions, and a window in two layers of every three."""

    model_type, class_name, overrules_tokenizer_class = "modernbert", "ModernBert", True
    options = RotaryFamily.options | {
        "encoder.direction": "bidirectional",
        "encoder.input_norm": "instead",
        "encoder.feed_forward.gated": True,
    }
    settings = {
        "hidden_size": "encoder.width",
        "num_hidden_layers": "encoder.layers",
        "num_attention_heads": "encoder.heads",
        "max_position_embeddings": "model.context",
        "intermediate_size": "encoder.feed_forward.expansion",
        "hidden_activation": "encoder.feed_forward.activation",
        "norm_eps": "encoder.norm_eps",
        "norm_bias": "encoder.norm_bias",
        "attention_bias": "encoder.attention.bias",
        "mlp_bias": "encoder.feed_forward.bias",
        "local_attention": "encoder.attention.window",
    }
    defaults = {
        "hidden_size": 768,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "intermediate_size": 1152,
        "hidden_activation": "gelu",
        "norm_eps": 1e-5,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "classifier_activation": "gelu",
        "classifier_pooling": "cls",
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
        **dict.fromkeys(("decoder_bias", "tie_word_embeddings"), True),
    }
    spellings = {"classifier_pooling": {"cls": "first", "mean": "mean"}}
    ignored = (
        "deterministic_flash_attn",
        "reference_compile",
        "repad_logits_with_grad",
        "sparse_prediction",
        "sparse_pred_ignore_index",
    )
    bases = {FULL: "global_rope_theta", SLIDING: "local_rope_theta"}
    dropout, scaled, mixed = "mlp_dropout", (FULL, SLIDING), True

    prefix, layers = "model.", "layers"
    trunk = {
        "embedding": "embeddings.tok_embeddings",
        "encoder.input_norm": "embeddings.norm",
        "encoder.norm": "final_norm",
    }
    layer = {
        "attention_norm": "attn_norm",
        "attention.query": "attn.Wqkv",
        "attention.key": "attn.Wqkv",
        "attention.value": "attn.Wqkv",
        "attention.output": "attn.Wo",
        "feed_forward_norm": "mlp_norm",
        "feed_forward.gate": "mlp.Wi",
        "feed_forward.up": "mlp.Wi",
        "feed_forward.down": "mlp.Wo",
    }
    heads = {
        "tokens": _head("ForMaskedLM", "decoder", decoder_bias="model.bias", **TIED),
        "labels": _head(CLASSIFIER, "classifier", classifier_pooling="head.reads"),
        "tags": _head(TAGGER, "classifier"),
    }
    example = {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}

    def slides(self, config: Config, layer: int) -> bool:
        return bool(layer % config["global_attn_every_n_layers"])

    def read(self, config: Config) -> Options:
        """`local_attention` counts the neighbours on both sides."""
        return super().read(config | {"local_attention": config["local_attention"] // 2 + 1})

    def write(self, options: Options) -> Config:
        config = super().write(options)
        window = config["local_attention"] or self.defaults["local_attention"]
        period = len(period_of(config["layer_types"]))
        return config | {"local_attention": 2 * (window - 1), "global_attn_every_n_layers": period}
