"""What a decoder is shown, and what becomes of the tokens that it chooses."""

import attrs
import pytest
import torch
from torch import nn

import lmloom
from support import DROPOUT, ENCODERS, scrambled, tiny

TEXT = "A text of some fifty bytes, which outgrows a window"
EOS = 256


class Stateless(lmloom.Encoder):
    width = 8

    def build(self, blueprint):
        return RunningMean()


class RunningMean(nn.Module):
    def forward(self, x, layout, state):
        return x + x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None], None


@pytest.fixture(params=[*ENCODERS.values(), Stateless()], ids=[*ENCODERS, "stateless"])
def any_model(request):
    return scrambled(tiny(encoder=request.param, regularizer=DROPOUT))


PROMPTS = ["seventeen tokens.", "a", "fiver", ""]


def test_prompts_give_the_same_batched_and_alone(any_model):
    scores = [any_model.score(prompt).log_prob for prompt in PROMPTS]
    assert list(map(float, any_model.score(PROMPTS))) == pytest.approx(scores, rel=1e-5)
    greedy = {"temperature": 0, "max_tokens": 12}
    assert any_model.generate(PROMPTS, **greedy) == [
        any_model.generate(p, **greedy) for p in PROMPTS
    ]


@attrs.define
class Script(lmloom.Decoder):
    """Writes the given ids, and keeps the log-probability that each had."""

    ids: list[int]

    def choose(self, log_probs, generator):
        SEEN.append(log_probs[0, self.ids[len(SEEN)]].item())
        return torch.tensor([self.ids[len(SEEN) - 1]])


SEEN = []


@pytest.fixture(autouse=True)
def _forget():
    SEEN.clear()


@pytest.mark.parametrize("prompt", [0, 3, 29])
def test_generation_far_past_the_window_uses_the_distribution_that_scores(any_model, prompt):
    result = any_model.generate(TEXT[:prompt], decoder=Script([*TEXT[prompt:].encode(), EOS]))
    assert (result.text, result.finish) == (TEXT[prompt:], "eos")
    assert sum(SEEN) == pytest.approx(
        any_model.score(result.text, given=TEXT[:prompt]).log_prob, rel=1e-5
    )


def test_cached_state_encodes_each_token_once(encoder):
    model, lengths = scrambled(tiny(encoder=encoder)), []
    model.encoder.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    model.generate("abc", decoder=Script([1] * 4), max_tokens=4)
    assert lengths == [4, 1, 1, 1]


@pytest.mark.parametrize(
    ("limit", "pieces"), [(6, ["a", "😀", "b"]), (3, ["a", "\ufffd"]), (0, [])]
)
def test_a_stream_never_splits_a_character_and_joins_to_the_whole(limit, pieces):
    model, options = scrambled(tiny()), {"decoder": Script([*"a😀b".encode()]), "max_tokens": limit}
    assert list(model.stream(**options)) == pieces
    SEEN.clear()
    whole = model.generate(**options)
    assert (whole.text, whole.finish) == ("".join(pieces), "length")


def test_samples_differ_and_a_seed_repeats_them():
    model = scrambled(tiny())
    samples = model.generate(["the"] * 70, seed=1, max_tokens=2)
    assert len({sample.ids[:1] for sample in samples}) > 20
    assert model.generate(["the"] * 70, seed=1, max_tokens=2) == samples
    assert model.generate(["the"] * 70, seed=2, max_tokens=2) != samples
    assert "".join(model.stream("the", seed=3)) == model.generate("the", seed=3).text


def test_a_wrong_decoding_option_is_named():
    with pytest.raises(lmloom.SpecError, match=r'(?s)top_p: expected.*Did you mean "temperature"'):
        lmloom.build(tiny()).generate(top_p=2, temprature=1)


@pytest.mark.parametrize(
    ("stop", "pieces", "finish"),
    [
        ("abc", ["x", "a", "abd"], "stop"),
        (["da", "d"], ["x", "a", "a", "b"], "stop"),
        ("cab", ["x", "a", "a", "b", "d", "a", "b", "ca"], "eos"),
    ],
)
def test_a_stream_holds_back_what_may_become_a_stop_string(stop, pieces, finish):
    model, options = scrambled(tiny()), {"decoder": Script([*b"xaabdabca", EOS]), "stop": stop}
    assert list(model.stream(**options)) == pieces
    SEEN.clear()
    whole = model.generate(**options)
    assert (whole.text, whole.finish) == ("".join(pieces), finish)
