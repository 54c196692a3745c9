"""The heads that several families have."""

from lmloom_huggingface.family import FamilyHead

CLASSIFIER, TAGGER = "ForSequenceClassification", "ForTokenClassification"
TIED = {"tie_word_embeddings": "model.tie"}

CAUSAL = FamilyHead("ForCausalLM", {"head": "lm_head"}, {"model.bias": False}, TIED)
AT_THE_END = FamilyHead(CLASSIFIER, {"head": "score"}, {"head.reads": "last", "model.bias": False})


def masked(transform: str, norm: str, output: str, bias: str = "", **settings: str) -> FamilyHead:
    """A square layer, a GELU and a norm before the output, whose bias may have a second name."""
    names = {"head.transform.linear": transform, "head.transform.norm": norm, "head": output}
    names["head.bias"] = f"{output}.bias {bias}"
    options = {"head.transform": "gelu", "head.norm": True, "head.norm_eps": 1e-12}
    return FamilyHead("ForMaskedLM", names, options, TIED | settings)


def at_the_start(activation: str, transform: str, output: str = "classifier") -> FamilyHead:
    names = {"head.transform.linear": transform, "head": output}
    return FamilyHead(CLASSIFIER, names, {"head.reads": "first", "head.transform": activation})


def tagger(output: str = "classifier") -> FamilyHead:
    return FamilyHead(TAGGER, {"head": output})
