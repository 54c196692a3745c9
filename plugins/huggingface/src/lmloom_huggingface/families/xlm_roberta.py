from lmloom_huggingface.families.roberta import Roberta


class XLMRoberta(Roberta):
    """RoBERTa with a multilingual SentencePiece vocabulary."""

    model_type, class_name, tokenizer_class = "xlm-roberta", "XLMRoberta", "XLMRobertaTokenizer"
