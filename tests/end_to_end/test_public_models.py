"""Models from the hub. The expected figures are those of transformers."""

import huggingface_hub
import pytest
import tokenizers
import transformers

from hub import TEXTS, assert_same_outputs, auto, public_model
from lmloom_scoring.filling import fill

pytestmark = pytest.mark.slow

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-cased"
HEADLESS = "sentence-transformers/all-MiniLM-L6-v2"
OTHERS = [
    "distilbert/distilgpt2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-70m",
    "answerdotai/ModernBERT-base",
    "FacebookAI/xlm-roberta-base",
]


@pytest.mark.parametrize("name", [GPT2, BERT, HEADLESS, *OTHERS])
def test_ids_and_logits_agree(name):
    ours = public_model(name)
    oracle = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    oracle.no_padding()
    for text in TEXTS:
        assert ours.tokenizer.encode(text) == oracle.encode(text, add_special_tokens=False).ids
    cls = transformers.AutoModel if name == HEADLESS else auto(ours.spec.objective.masked)
    theirs = cls.from_pretrained(name, dtype="float32")
    if "pythia" in name:  # Its logits exceed 1,000, and float32 alone moves them by 3e-3.
        ours, theirs = ours.double(), theirs.double()
    assert_same_outputs(ours, theirs, tolerance=1e-3)


def test_gpt2s_scores():
    model, texts = public_model(GPT2), ["Hello world!", "The dog barked at the cat"]
    scores = [float(each) for eos in (False, True) for each in model.score(texts, eos=eos)]
    assert scores == pytest.approx([-15.9956, -28.8882, -22.6214, -38.4911], abs=1e-3)


def test_berts_fills():
    found = fill(public_model(BERT), "The students [MASK] to learn.", top=3)
    expected = {"have": 0.1435, "want": 0.0718, "continue": 0.0668}
    assert {each.text: each.probability for each in found} == pytest.approx(expected, abs=1e-4)


def test_distilbert_has_the_published_pseudo_log_likelihood():
    score = public_model("distilbert/distilbert-base-uncased").score(
        "the keys to the cabinet are on the table"
    )
    assert score.log_prob == pytest.approx(-19.63, abs=0.01)
