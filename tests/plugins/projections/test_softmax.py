import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom_projections.softmax import Softmax
from support import tiny

LOGITS = st.lists(st.floats(-50, 50), min_size=2, max_size=8).map(
    lambda values: torch.tensor(values, dtype=torch.float64)
)


def test_softmax_by_hand():
    logits = torch.tensor([0, math.log(9)])
    assert Softmax().log_probs(logits).exp().tolist() == pytest.approx([0.1, 0.9])
    assert Softmax(temperature=2).log_probs(logits).exp().tolist() == pytest.approx([0.25, 0.75])
    assert Softmax(temperature=1e9).log_probs(logits).exp().tolist() == pytest.approx([0.5, 0.5])


def test_temperature_zero_is_one_hot_and_cannot_be_trained():
    cold = Softmax(temperature=0)
    assert cold.log_probs(torch.tensor([[1.0, 3, 3]])).exp().tolist() == [[0, 1, 0]]
    with pytest.raises(lmloom.SpecError, match="no gradient"):
        lmloom.check(tiny(projection=cold))


@given(LOGITS, st.floats(0.1, 10), st.floats(-100, 100))
def test_softmax_is_on_the_simplex_keeps_order_and_ignores_a_shift(logits, temperature, shift):
    softmax = Softmax(temperature=temperature)
    log_probs = softmax.log_probs(logits)
    assert log_probs.exp().sum().item() == pytest.approx(1)
    assert (log_probs[logits.argsort()].diff() >= 0).all()
    torch.testing.assert_close(softmax.log_probs(logits + shift), log_probs)


def test_the_default_loss_takes_ids_or_distributions():
    logits = torch.tensor([[0.7, 0.2, 0.1]]).log()
    smoothed = torch.tensor([[0.9, 0, 0]]) + 0.1 / 3
    assert Softmax().loss(logits, torch.tensor([0])).item() == pytest.approx(-math.log(0.7))
    assert Softmax().loss(logits, smoothed).item() == pytest.approx(0.4633, abs=5e-5)


def test_an_impossible_symbol_costs_nothing_unless_it_is_a_target():
    logits, targets = torch.tensor([[0, 0, -math.inf]]), torch.tensor([[0.5, 0.5, 0]])
    assert Softmax().loss(logits, targets).item() == pytest.approx(math.log(2))
