import math
from pathlib import Path

import pytest
import torch
from torch import nn

import lmloom
from lmloom._inference import windows
from support import (
    DROPOUT,
    ENCODERS,
    MASKED,
    RARER_ENCODERS,
    next_log_probs,
    scrambled,
    sentences,
    tiny,
    train,
)

TEXT = "A text of some fifty bytes, which outgrows a window"
BOS = EOS = 256


def brute_force(model, text, start_of):
    """The log-probability of each token and EOS, each from a pass of its own."""
    ids = [BOS, *text.encode(), EOS]
    return [
        next_log_probs(model, ids[start_of(t) : t + 1])[ids[t + 1]].item()
        for t in range(len(ids) - 1)
    ]


def window_start(context, stride):
    return lambda t: next(start for start in range(0, t + 1, stride) if t < start + context)


@pytest.mark.parametrize(
    ("context", "stride"), [(16, 16), (16, 1), (16, 5), (7, 7), (7, 3), (1, 1)]
)
def test_every_token_is_scored_once_at_any_stride(encoder, context, stride):
    model = scrambled(tiny(encoder=encoder))
    figures = model.evaluate({"text": TEXT}, context=context, stride=stride)
    expected = brute_force(model, TEXT, window_start(context, stride))
    assert figures["tokens"] == len(TEXT) + 1
    assert figures["loss"] == pytest.approx(-sum(expected) / len(expected), rel=1e-5)


def test_by_default_windows_do_not_overlap():
    model = scrambled(tiny())
    assert model.evaluate({"text": TEXT}) == model.evaluate({"text": TEXT}, context=16, stride=16)


def test_a_recurrent_model_carries_its_state_through(monkeypatch):
    monkeypatch.setattr(windows, "batch_tokens", lambda model: 8)
    model = scrambled(tiny(encoder=ENCODERS["lstm"]))
    expected = brute_force(model, TEXT, lambda t: 0)
    assert model.evaluate({"text": TEXT})["loss"] == pytest.approx(-sum(expected) / 52, rel=1e-5)
    scores = model.score([TEXT[20:], "", TEXT[20:]], given=TEXT[:20])
    assert [scores[0].log_prob, scores[2].log_prob] == pytest.approx(
        [sum(expected[20:])] * 2, rel=1e-5
    )


def test_figures_follow_their_definitions_on_chinese_text():
    figures = scrambled(tiny(tokenizer="byte")).evaluate({"text": "天下 大勢"})
    nats = figures["loss"] * 14
    assert (figures["tokens"], figures["bytes"]) == (14, 13)
    assert figures["perplexity"] == pytest.approx(math.exp(nats / 14))
    assert figures["word_perplexity"] == pytest.approx(math.exp(nats / 3))
    assert figures["bits_per_byte"] == pytest.approx(nats / 13 / math.log(2))


def test_examples_are_evaluated_as_they_are_scored(encoder):
    model = scrambled(tiny(encoder=encoder, data={"documents": "line", "stream": False}))
    figures = model.evaluate({"text": "one\nand two\n\nthree\n"})
    scores = model.score(["one", "and two", "three"])
    assert figures["tokens"] == sum(score.tokens for score in scores) == 18
    assert figures["loss"] * 18 == pytest.approx(-sum(map(float, scores)))


def test_a_file_is_read_as_the_run_read_its_data():
    Path("latin.txt").write_bytes("é\r\nè\r\n".encode("latin-1"))
    model = scrambled(tiny(data={"encoding": "latin-1", "documents": "line"}))
    assert model.evaluate("latin.txt") == model.evaluate({"text": ["é", "è"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 17}, "would skip tokens"),
        ({"stride": 0}, "at least 1"),
        ({"context": 17}, "longer than this model's 16"),
        ({"split": "test"}, "no test split"),
        ({"files": {"text": ""}}, "no text"),
    ],
)
def test_an_impossible_evaluation_is_refused(options, message):
    model = lmloom.build(tiny(encoder={"type": "transformer", "positions": "learned"}))
    with pytest.raises(lmloom.LmloomError, match=message):
        model.evaluate(**options)


def test_a_long_text_is_scored_in_windows_that_move_by_half():
    model = scrambled(tiny())
    expected = brute_force(model, TEXT, window_start(16, 8))
    assert model.score(TEXT).log_prob == pytest.approx(sum(expected), rel=1e-5)
    assert model.score(TEXT, eos=False).log_prob == pytest.approx(sum(expected[:-1]), rel=1e-5)
    rest = model.score(TEXT[30:], given=TEXT[:30])
    assert (rest.tokens, rest.log_prob) == (22, pytest.approx(sum(expected[30:]), rel=1e-5))


def test_the_empty_text_is_eos_alone_and_the_empty_prefix_is_certain():
    model = scrambled(tiny())
    assert model.score("").log_prob == pytest.approx(next_log_probs(model, [BOS])[EOS].item())
    assert (model.score("", eos=False).log_prob, model.score([])) == (0, [])


def test_inference_uses_no_dropout_and_leaves_the_mode_alone():
    model = scrambled(tiny(regularizer=DROPOUT))
    expected = model.score(TEXT)
    assert model.train().score(TEXT) == expected
    next(model.stream(seed=0))
    assert all(module.training for module in model.modules())
    assert torch.is_grad_enabled()


@pytest.mark.slow
def test_bos_does_no_harm_after_training_on_one_long_file(encoder):
    encoder = {"type": encoder["type"], "width": 48, "layers": 1}
    model = train(tiny(sentences(3000), encoder=encoder, train={"steps": 200, "batch_size": 8}))
    assert model.score(" purrs\n", given="the cat", eos=False).log_prob > -0.5
    assert model.generate("e dog", temperature=0, max_tokens=7).text == " barks\n"
    # A text may start anywhere, so its first token is about as likely as it is common.
    assert model.score("h", eos=False).log_prob == pytest.approx(math.log(1.5 / 13.75), abs=1.5)


class NeverZ(lmloom.Projection):
    def log_probs(self, logits):
        return logits.index_fill(-1, torch.tensor(ord("z")), -math.inf).log_softmax(-1)


def test_a_token_of_probability_zero_is_counted():
    model = scrambled(tiny(projection=NeverZ()))
    figures, score = model.evaluate({"text": "buzz"}), model.score("buzz")
    assert (figures["perplexity"], figures["zero_probability_tokens"]) == (math.inf, 2)
    assert (score.log_prob, score.zero_probability_tokens) == (-math.inf, 2)


def test_the_best_checkpoint_follows_the_projections_own_loss():
    class OwnLoss(NeverZ):
        def loss(self, logits, targets):
            return nn.functional.cross_entropy(logits, targets, reduction="none")

    model = train(
        tiny(projection=OwnLoss(), data={"validation": {"text": "lazy quiz"}}, train={"steps": 50})
    )
    rows = [row["validation"] for row in model.history if "validation" in row]
    assert (
        model.summary["validation"] == min(rows, key=lambda row: row["projection_loss"]) != rows[-1]
    )


def test_per_token_scores_and_the_next_distribution_equal_plain_passes(encoder):
    model = scrambled(tiny(encoder=encoder))
    short, long = model.score(["ab", "the dog barks"], given="x")
    for score in (short, long):
        ids = [256, *b"x", *score.text.encode(), 256]
        expected = [next_log_probs(model, ids[:i])[ids[i]].item() for i in range(2, len(ids))]
        assert list(score.ids) == ids[2:]
        assert list(score.log_probs) == pytest.approx(expected, abs=1e-4)
    expected = torch.stack([next_log_probs(model, [256, *text]) for text in (b"the", b"")])
    torch.testing.assert_close(model.next_log_probs(["the", ""]), expected)
    far = "the dog barks " * 5  # past the context, by the rule of `score`
    last = model.score(far + "t", eos=False).log_probs[-1]
    assert model.next_log_probs(far)[ord("t")].item() == pytest.approx(last, abs=1e-4)


@pytest.mark.parametrize("tables", [{}, {"encoder": ENCODERS["lstm"]}, MASKED])
def test_encodings_are_those_of_one_pass(tables):
    model, texts = scrambled(tiny(**tables)), ["the dog barks.", "", "a"]
    every, lasts = model.encodings(texts), model.encodings(texts, last=True)
    for text, found, last in zip(texts, every, lasts, strict=True):
        ids = [256, *text.encode(), *[256] * (tables is MASKED)]
        expected = model.advance(torch.tensor([ids]))[0][0]
        torch.testing.assert_close((found, last), (expected, expected[-1]))
    assert len(model.encodings("x" * 99)) == 100 + (tables is MASKED)


rarer_encoders = pytest.mark.parametrize("table", RARER_ENCODERS.values(), ids=RARER_ENCODERS)


@rarer_encoders
def test_the_rarer_encoders_give_the_same_batched_and_alone(table):
    model, prompts = scrambled(tiny(encoder=table)), ["a", "fiver", "seventeen tokens."]
    alone = [model.score(prompt).log_prob for prompt in prompts]
    assert [score.log_prob for score in model.score(prompts)] == pytest.approx(alone, rel=1e-5)
    greedy = {"temperature": 0, "max_tokens": 6}
    assert model.generate(prompts, **greedy) == [model.generate(p, **greedy) for p in prompts]


@pytest.mark.parametrize("tokenizer", ["char", "word", {"type": "bpe", "vocab_size": 262}], ids=str)
def test_bytes_are_counted_in_the_text_and_not_in_its_tokens(tokenizer):
    model, text = scrambled(tiny("天下 大勢 分久 " * 20, tokenizer=tokenizer)), "天下  大勢 久分"
    figures = model.evaluate({"text": text})
    assert figures["tokens"] < figures["bytes"] == 21
    bits = figures["loss"] * (len(model.tokenizer.encode(text)) + 1) / math.log(2)
    assert figures["bits_per_byte"] == pytest.approx(bits / 21)


def test_a_space_on_either_side_of_a_context_gives_the_tokens_of_running_text():
    model = scrambled(tiny(tokenizer={"type": "bpe", "vocab_size": 270}))
    whole, rest = model.score("the dog"), model.score("dog", given="the ")
    assert model.tokenizer.decode(rest.ids[:-1]) == " dog"
    assert rest.log_probs == pytest.approx(whole.log_probs[-rest.tokens :])


@pytest.mark.parametrize("setting", [{"data.stream": False}, {"data.pack": True}])
def test_a_setting_that_keeps_documents_apart_holds_for_another_file(setting):
    model, lines = scrambled(tiny()), ["the dog", "an owl", "a cat"]
    overrides = {"data.documents": "line", **setting}
    found = model.evaluate({"text": "\n".join(lines)}, overrides=overrides)
    nats = -sum(score.log_prob for score in model.score(lines))
    assert found["loss"] * found["tokens"] == pytest.approx(nats, rel=1e-5)
