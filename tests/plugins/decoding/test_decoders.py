import itertools
import math

import pytest
import torch

import lmloom
from lmloom_decoding.decoders import Beam, Greedy, Sampling
from support import LETTERS, scrambled, tiny

P = [0.125, 0.5, 0.125, 0.25]
LOG_P = torch.tensor([P]).log()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, P),
        ({"top_p": 0.75}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.76}, [1 / 7, 4 / 7, 0, 2 / 7]),
        ({"top_p": 1e-8}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_k": 99}, P),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 22, 16 / 22, 1 / 22, 4 / 22]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
    ],
)
def test_sampling_by_hand(options, expected):
    sampling = Sampling(**options)
    assert sampling.distribution(LOG_P)[0].tolist() == pytest.approx(expected)
    draws = sampling.choose(LOG_P.expand(20_000, 4), torch.Generator().manual_seed(0))
    assert (draws.bincount(minlength=4) / 20_000).tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("temperature", [1e6, 1e300])
def test_no_temperature_revives_an_impossible_token(temperature):
    log_probs = torch.tensor([[-0.1, -math.inf, -2.4]])
    probabilities = Sampling(temperature=temperature, top_k=3).distribution(log_probs)
    assert probabilities[0].tolist() == pytest.approx([0.5, 0, 0.5], abs=1e-5)


@pytest.mark.parametrize("decoder", [Greedy(), Sampling(temperature=0), Sampling(top_k=1)])
def test_greedy_takes_the_lowest_id_on_a_tie(decoder):
    assert decoder.choose(torch.tensor([[0.2, 0.4, 0.4]]).log(), None).tolist() == [1]


def three_letters(**tables):
    return scrambled(tiny("abc" * 9, tokenizer=LETTERS, **tables))


@pytest.mark.parametrize("penalty", [0, 0.6, 2])
def test_a_beam_wide_enough_finds_the_best_of_all_strings(encoder, penalty):
    model = three_letters(encoder=encoder)
    strings = [["".join(s) for s in itertools.product("abc", repeat=n)] for n in range(5)]
    ended = model.score(itertools.chain(*strings[:4]), given="b")
    cut = model.score(strings[4], given="b", eos=False)
    best = max(ended + cut, key=lambda score: score.log_prob / score.tokens**penalty)
    found = model.generate("b", decoder=Beam(width=108, length_penalty=penalty), max_tokens=4)
    assert (found.text, found.finish) == (best.text, "eos" if best in ended else "length")


def test_beams_are_the_same_batched_alone_and_streamed(encoder):
    model, options = scrambled(tiny(encoder=encoder)), {"decoder": "beam", "max_tokens": 6}
    prompts = ["seventeen tokens.", "a", "fiver"]
    alone = [model.generate(prompt, **options) for prompt in prompts]
    assert model.generate(prompts, **options) == alone
    assert "".join(model.stream("a", **options)) == alone[1].text
    assert model.generate(prompts, width=1, **options) == model.generate(
        prompts, temperature=0, max_tokens=6
    )


def test_a_beam_of_five_over_a_support_of_two_holds_nothing_impossible():
    class TwoLetters(lmloom.Projection):
        def log_probs(self, logits):
            return logits.index_fill(-1, torch.tensor([2, 3]), -math.inf).log_softmax(-1)

    model, fed = three_letters(projection=TwoLetters()), []
    model.embedding.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0][:, -1]))
    assert set(model.generate(decoder=Beam(width=5), max_tokens=5).text) <= {"a", "b"}
    assert len(fed[1]) == 2
    assert torch.cat(fed[1:]).max() == 1


@pytest.mark.parametrize("decoder", ["sampling", "beam"])
def test_every_decoder_stops_before_a_stop_string(decoder):
    model = three_letters()
    results = model.generate([""] * 20, decoder=decoder, stop=["ab", "c"], seed=1, max_tokens=9)
    assert not any("ab" in each.text or "c" in each.text for each in results)
    stopped = [each for each in results if each.finish == "stop"]
    assert all(
        model.tokenizer.decode(each.ids) in (each.text + "ab", each.text + "c") for each in stopped
    )
    assert stopped or decoder == "beam"
