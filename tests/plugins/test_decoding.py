import math

import pytest
import torch

from lmloom_decoding.greedy import Greedy
from lmloom_decoding.sampling import Sampling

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
