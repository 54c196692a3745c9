"""The families that come with lmloom, a file for each."""

FAMILIES = {
    "gpt2": ("GPT2", "GPT-2 and DistilGPT2"),
    "llama": ("Llama", "Llama 1 to 3, SmolLM2 and TinyLlama"),
    "distilbert": ("DistilBert", "DistilBERT"),
    "roberta": ("Roberta", "RoBERTa"),
    "bert": ("Bert", "BERT and MiniLM"),
    "mistral": ("Mistral", "Mistral"),
    "qwen2": ("Qwen2", "Qwen2 and Qwen2.5"),
    "qwen3": ("Qwen3", "Qwen3, without experts"),
    "gemma3_text": ("Gemma3", "Gemma 3, without images"),
    "phi3": ("Phi3", "Phi-3 and Phi-4"),
    "olmo2": ("Olmo2", "OLMo 2"),
    "gpt_neox": ("GPTNeoX", "GPT-NeoX and Pythia"),
    "xlm-roberta": ("XLMRoberta", "XLM-RoBERTa"),
    "modernbert": ("ModernBert", "ModernBERT"),
}
"""Classes and summaries by `model_type`. An export tries them in this order, so of two families
that can hold the same model, the narrower or the better known comes first."""
