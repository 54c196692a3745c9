import math

import pytest
import torch

import lmloom
from lmloom_scoring.filling import fill
from support import MASKED, scrambled, slow, tiny, train

LINES = {"data": {"documents": "line", "stream": False}, "train": {"steps": 200, "batch_size": 16}}


@pytest.mark.parametrize(
    "tokenizer", [slow("byte"), slow("word"), {"type": "bpe", "vocab_size": 268}]
)
def test_a_causal_model_picks_a_whole_word_by_what_follows_the_gap(tokenizer):
    model = train(tiny(tokenizer=tokenizer, encoder={"width": 32}, **LINES))
    for verb, animal in [("barks", "dog"), ("hoots", "owl")]:
        best = fill(model, f"the [MASK] {verb}")[0]
        assert (best.text, best.probability) == (animal, pytest.approx(1, abs=0.05))
    assert fill(model, "[MASK] cat purrs")[0].text == "the"
    assert fill(model, "the cat [MASK]", top=1)[0].text == "purrs"


def test_causal_candidates_share_the_probability_of_their_sentences():
    model = scrambled(tiny())
    found = {each.text: each.probability for each in fill(model, "a [MASK].", ["bc", "d e"])}
    first, second = model.score(["a bc.", "a d e."])
    assert math.log(found["bc"] / found["d e"]) == pytest.approx(first.log_prob - second.log_prob)
    assert sum(found.values()) == pytest.approx(1)


@pytest.mark.parametrize("tokenizer", ["word", {"type": "bpe", "vocab_size": 283}])
@pytest.mark.slow
def test_a_masked_model_fills_the_gap_directly(tokenizer):
    model = train(tiny(tokenizer=tokenizer, **MASKED, **LINES))
    (best,) = fill(model, "the [MASK] barks", top=1)
    assert best.text == "dog"
    assert fill(model, "the [MASK] barks", ["cat", "dog"])[0].probability == pytest.approx(
        best.probability
    )
    assert len(fill(model, "the dog " * 30 + "[MASK] the" * 1 + " cat" * 30)) == 5


def test_a_masked_candidate_of_two_tokens_is_revealed_from_the_left():
    model, expected = scrambled(tiny(**MASKED)), 0
    for inputs, place, symbol in [([257, 257], 2, ord("b")), ([ord("b"), 257], 3, ord("c"))]:
        hidden, _ = model.advance(torch.tensor([[256, ord("a"), *inputs, ord("."), 256]]))
        expected += model.log_probs(hidden)[0, place, symbol].item()
    assert math.log(fill(model, "a[MASK].", ["bc"])[0].probability) == pytest.approx(expected)


@pytest.mark.parametrize("arguments", [["no gap"], ["[MASK] [MASK]"], ["[MASK]", ["a", ""]]])
def test_a_wrong_request_is_refused(arguments):
    with pytest.raises(lmloom.LmloomError):
        fill(lmloom.build(tiny()), *arguments)


def test_the_command(cli):
    scrambled(tiny()).save("run")
    found = cli("fill", "run", "a [MASK]", "--candidates", "b, cc", "--json")[0]["candidates"]
    wanted = fill(lmloom.load("run"), "a [MASK]", ["b", "cc"])
    assert [each["text"] for each in found] == [each.text for each in wanted]
    assert found[0]["probability"] > found[1]["probability"]
    assert sum(each["probability"] for each in found) == pytest.approx(1)


@pytest.mark.parametrize("tables", [{}, MASKED])
def test_a_candidate_outside_the_vocabulary_is_named(tables):
    model = scrambled(tiny(tokenizer="word", **tables))
    with pytest.raises(lmloom.LmloomError, match='"zebra" is not in the vocabulary'):
        fill(model, "the [MASK] barks", ["dog", "zebra"])
    assert len(fill(model, "the [MASK] barks", ["dog", "<unk>"])) == 2
    assert model.score("the zebra barks at zebras").unknown_tokens == 3
