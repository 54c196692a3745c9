"""What each family of models is in lmloom's terms. Opening and exporting both read these tables."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs


class Setting(NamedTuple):
    """A key of config.json, what transformers assumes without it, and the spec keys it sets."""

    key: str
    default: Any
    options: str  # separated by spaces


class LabelHead(NamedTuple):
    """The end of its class's name, the spec keys that it sets, and its modules' names."""

    suffix: str
    options: Mapping[str, Any]
    names: Mapping[str, str]


@attrs.frozen(kw_only=True)
class Family:
    """`options` are the same in all of its models, and `only` has the settings that must be so.

    `trunk`, `layer` and `head` map our modules' names to theirs, as do whole names of tensors.
    Theirs are without `prefix`, and a tensor that they keep twice has both names.
    """

    model_type: str
    class_name: str
    prefix: str
    options: Mapping[str, Any]
    settings: tuple[Setting, ...]
    only: Mapping[str, Any]
    dropout: str | None
    trunk: Mapping[str, str]
    layers: str
    layer: Mapping[str, str]
    head: Mapping[str, str]
    classifier: LabelHead
    tagger: str = "classifier"
    suffix: str = "ForMaskedLM"
    transposed: bool = False  # The matrices of its layers are [inputs, outputs].
    after_padding: bool = False  # Its positions are counted from pad_token_id + 1.
    aliases: Mapping[str, str] = attrs.Factory(dict)  # Keys that win over those they stand for.

    @property
    def masked(self) -> bool:
        return bool(self.options["encoder.direction"] == "bidirectional")

    def predicting(self, outputs: str) -> "Family":
        """The family with the head for those outputs."""
        tagger = LabelHead(TAGGER, {}, {"head": self.tagger})
        if not (head := {"labels": self.classifier, "tags": tagger}.get(outputs)):
            return self
        plain = {"head.outputs": outputs, "head.norm": False, "model.bias": True, TIE: False}
        settings = (
            s._replace(options=" ".join(o for o in s.options.split() if not o.startswith("head.")))
            for s in self.settings
            if s.options != TIE
        )
        kept = {key: value for key, value in self.options.items() if not key.startswith("head.")}
        return attrs.evolve(
            self,
            options={**kept, **plain, TRANSFORM: "none", **head.options},
            settings=tuple(settings),
            head=head.names,
            suffix=head.suffix,
        )


WIDTH, LAYERS, HEADS = "encoder.width", "encoder.layers", "encoder.heads"
CONTEXT, TIE, EPS, SEGMENTS = "model.context", "model.tie", "encoder.norm_eps", "encoder.segments"
INNER, ACTIVATION = "encoder.feed_forward.expansion", "encoder.feed_forward.activation"
KV_HEADS, ATTENTION_BIAS = "encoder.attention.kv_heads", "encoder.attention.bias"
MLP_BIAS, TRANSFORM = "encoder.feed_forward.bias", "head.transform"

_CAUSAL = {
    "encoder.type": "transformer",
    "encoder.direction": "causal",
    "encoder.positions": "learned",
    "encoder.norm": "layer",
    "encoder.norm_position": "pre",
    "encoder.norm_bias": True,
    "encoder.attention.type": "multi-head",
    "encoder.attention.qk_norm": False,
    "encoder.feed_forward.type": "mlp",
    "encoder.feed_forward.gated": False,
    "model.bias": False,
    "head.norm": False,
    "projection.type": "softmax",
    "projection.temperature": 1.0,
    SEGMENTS: 0,
    KV_HEADS: None,
    ATTENTION_BIAS: True,
    MLP_BIAS: True,
    TRANSFORM: "none",
}
_MASKED = _CAUSAL | {
    "encoder.direction": "bidirectional",
    "encoder.norm_position": "post",
    "model.bias": True,
    "head.norm": True,
    TRANSFORM: "gelu",
}

CLASSIFIER = "ForSequenceClassification"
TAGGER = "ForTokenClassification"
_AT_THE_END = LabelHead(CLASSIFIER, {"head.reads": "last", "model.bias": False}, {"head": "score"})


def _at_the_start(activation: str, transform: str, output: str = "classifier") -> LabelHead:
    options = {"head.reads": "first", TRANSFORM: activation}
    return LabelHead(CLASSIFIER, options, {"head.transform.linear": transform, "head": output})


GPT2 = Family(
    model_type="gpt2",
    class_name="GPT2",
    prefix="transformer.",
    options=_CAUSAL,
    settings=(
        Setting("n_embd", 768, WIDTH),
        Setting("n_layer", 12, LAYERS),
        Setting("n_head", 12, HEADS),
        Setting("n_positions", 1024, CONTEXT),
        Setting("n_inner", None, INNER),
        Setting("activation_function", "gelu_new", ACTIVATION),
        Setting("layer_norm_epsilon", 1e-5, EPS),
        Setting("tie_word_embeddings", True, TIE),
    ),
    only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    dropout="resid_pdrop",
    trunk={"embedding": "wte", "encoder.positions.table": "wpe", "encoder.norm": "ln_f"},
    layers="h",
    layer={
        "attention_norm": "ln_1",
        "attention.query": "attn.c_attn",
        "attention.key": "attn.c_attn",
        "attention.value": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "feed_forward.up": "mlp.c_fc",
        "feed_forward.down": "mlp.c_proj",
    },
    head={"head": "lm_head"},
    classifier=_AT_THE_END,
    suffix="LMHeadModel",
    transposed=True,
    aliases={
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    },
)

LLAMA = Family(
    model_type="llama",
    class_name="Llama",
    prefix="model.",
    options=_CAUSAL
    | {
        "encoder.positions": "rotary",
        "encoder.norm": "rms",
        "encoder.norm_bias": False,
        "encoder.feed_forward.gated": True,
    },
    settings=(
        Setting("hidden_size", 4096, WIDTH),
        Setting("num_hidden_layers", 32, LAYERS),
        Setting("num_attention_heads", 32, HEADS),
        Setting("num_key_value_heads", None, KV_HEADS),
        Setting("max_position_embeddings", 2048, CONTEXT),
        Setting("intermediate_size", 11008, INNER),
        Setting("hidden_act", "silu", ACTIVATION),
        Setting("rms_norm_eps", 1e-6, EPS),
        Setting("rope_theta", 10_000.0, "encoder.attention.rotary_base"),
        Setting("attention_bias", False, ATTENTION_BIAS),
        Setting("mlp_bias", False, MLP_BIAS),
        Setting("tie_word_embeddings", False, TIE),
    ),
    only={"rope_type": "default", "partial_rotary_factor": 1},
    dropout=None,
    trunk={"embedding": "embed_tokens", "encoder.norm": "norm"},
    layers="layers",
    layer={
        "attention_norm": "input_layernorm",
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.output": "self_attn.o_proj",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.gate": "mlp.gate_proj",
        "feed_forward.up": "mlp.up_proj",
        "feed_forward.down": "mlp.down_proj",
    },
    head={"head": "lm_head"},
    classifier=_AT_THE_END,
    tagger="score",
    suffix="ForCausalLM",
)

_EMBEDDINGS = {
    "embedding": "embeddings.word_embeddings",
    "encoder.positions.table": "embeddings.position_embeddings",
    "encoder.segments": "embeddings.token_type_embeddings",
    "encoder.norm": "embeddings.LayerNorm",
}
_BERT_SETTINGS = (
    Setting("hidden_size", 768, WIDTH),
    Setting("num_hidden_layers", 12, LAYERS),
    Setting("num_attention_heads", 12, HEADS),
    Setting("max_position_embeddings", 512, CONTEXT),
    Setting("type_vocab_size", 2, SEGMENTS),
    Setting("intermediate_size", 3072, INNER),
    Setting("layer_norm_eps", 1e-12, f"{EPS} head.norm_eps"),
    Setting("tie_word_embeddings", True, TIE),
)

BERT = Family(
    model_type="bert",
    class_name="Bert",
    prefix="bert.",
    options=_MASKED,
    settings=(*_BERT_SETTINGS, Setting("hidden_act", "gelu", f"{ACTIVATION} {TRANSFORM}")),
    only={"position_embedding_type": "absolute", "is_decoder": False},
    dropout="hidden_dropout_prob",
    trunk=_EMBEDDINGS,
    layers="encoder.layer",
    layer={
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward.up": "intermediate.dense",
        "feed_forward.down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
    head={
        "head.transform.linear": "cls.predictions.transform.dense",
        "head.transform.norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions.decoder",
        "head.bias": "cls.predictions.decoder.bias cls.predictions.bias",
    },
    classifier=_at_the_start("tanh", "bert.pooler.dense"),
)

ROBERTA = attrs.evolve(
    BERT,
    model_type="roberta",
    class_name="Roberta",
    prefix="roberta.",
    settings=(*_BERT_SETTINGS, Setting("hidden_act", "gelu", ACTIVATION)),
    head={
        "head.transform.linear": "lm_head.dense",
        "head.transform.norm": "lm_head.layer_norm",
        "head": "lm_head.decoder",
        "head.bias": "lm_head.decoder.bias lm_head.bias",
    },
    classifier=_at_the_start("tanh", "classifier.dense", "classifier.out_proj"),
    after_padding=True,
)

DISTILBERT = Family(
    model_type="distilbert",
    class_name="DistilBert",
    prefix="distilbert.",
    options=_MASKED | {EPS: 1e-12, "head.norm_eps": 1e-12},
    settings=(
        Setting("dim", 768, WIDTH),
        Setting("n_layers", 6, LAYERS),
        Setting("n_heads", 12, HEADS),
        Setting("max_position_embeddings", 512, CONTEXT),
        Setting("hidden_dim", 3072, INNER),
        Setting("activation", "gelu", f"{ACTIVATION} {TRANSFORM}"),
        Setting("tie_word_embeddings", True, TIE),
    ),
    only={},
    dropout="dropout",
    trunk=_EMBEDDINGS,
    layers="transformer.layer",
    layer={
        "attention.query": "attention.q_lin",
        "attention.key": "attention.k_lin",
        "attention.value": "attention.v_lin",
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "feed_forward.up": "ffn.lin1",
        "feed_forward.down": "ffn.lin2",
        "feed_forward_norm": "output_layer_norm",
    },
    head={
        "head.transform.linear": "vocab_transform",
        "head.transform.norm": "vocab_layer_norm",
        "head": "vocab_projector",
    },
    classifier=_at_the_start("relu", "pre_classifier"),
    aliases={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
    },
)

FAMILIES = {family.model_type: family for family in (GPT2, LLAMA, DISTILBERT, ROBERTA, BERT)}
"""An export takes the first that fits, so the narrower of two comes first."""
