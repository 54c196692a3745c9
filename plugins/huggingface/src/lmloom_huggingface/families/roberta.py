from lmloom_huggingface.families.bert import Bert
from lmloom_huggingface.families.heads import at_the_start, masked, tagger


class Roberta(Bert):
    """Like BERT, with other heads, and with positions that count on from the padding token."""

    model_type, class_name, tokenizer_class = "roberta", "Roberta", "RobertaTokenizer"
    prefix, after_padding = "roberta.", True
    heads = {
        "tokens": masked(
            "lm_head.dense",
            "lm_head.layer_norm",
            "lm_head.decoder",
            "lm_head.bias",
            layer_norm_eps="head.norm_eps",
        ),
        "labels": at_the_start("tanh", "classifier.dense", "classifier.out_proj"),
        "tags": tagger(),
    }
