"""`train.recompute` with parts that keep state. The oracle is the same run without it."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import lmloom
from blocks import IDIOMS, at_the_start, encoder_with, outcome, previous
from support import ENCODERS, SGD, gradients, random_ids, scrambled, slow_except, tiny, train


@pytest.mark.parametrize("idiom", slow_except(IDIOMS, *IDIOMS[::2]))
def test_a_run_ends_with_the_same_weights_and_state(idiom):
    spec = tiny(encoder=encoder_with(idiom), **SGD, train={"steps": 3})
    torch.testing.assert_close(outcome(spec, recompute=True), outcome(spec), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["lstm", "transformer"])
def test_weights_that_a_regularizer_swaps_in_serve_both_passes(name):
    class Noisy(lmloom.Regularizer):
        def perturb(self, weights):
            return {w.name: F.dropout(w.parameter, 0.3) for w in weights}

    spec = tiny(encoder=ENCODERS[name], regularizer=[Noisy()], train={"steps": 3})
    torch.testing.assert_close(outcome(spec, recompute=True), outcome(spec), rtol=0, atol=0)


def assert_same_when_recomputed(idiom, work):
    spec = tiny(encoder=encoder_with(idiom))
    weights = scrambled(spec).state_dict()

    def with_weights(model):
        model.load_state_dict(weights)
        return work(model)

    plain, twice = (at_the_start(spec, with_weights, recompute=flag) for flag in (False, True))
    torch.testing.assert_close(twice, plain)


def one_pass(model):
    model(lmloom.Batch.from_ids(random_ids(2, 9))).total.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_statistics_of_a_scripted_module_count_each_batch_once():
    def found(model):
        model.encoder.layers[1].norm = torch.jit.script(torch.nn.BatchNorm1d(8))
        for _ in range(3):
            one_pass(model)
        return gradients(model), model.state_dict()

    def normalised(block, x, layout):
        return getattr(block, "norm", torch.sin)(block.up(x))

    assert_same_when_recomputed(normalised, found)


def out_of_sight(start):
    """From its call number `start`, it depends on a counter that only a closure holds."""
    ticks = itertools.count()
    return lambda block, x, layout: block.up(x) * max(next(ticks) - start, 1)


@pytest.mark.parametrize("start", [0, 20])
def test_state_that_is_out_of_sight_is_refused_whenever_it_shows(start):
    spec = tiny(encoder=encoder_with(out_of_sight(start)), train={"recompute": True})
    with pytest.raises(lmloom.LmloomError, match=r"train\.recompute: encoder\.layers\.\d cannot"):
        train(spec)


def test_it_is_refused_at_once_though_a_matrix_of_zeros_hides_it_from_the_outputs():
    spec = tiny(encoder=encoder_with(out_of_sight(0)))
    with pytest.raises(lmloom.LmloomError, match="other numbers"):
        at_the_start(spec, one_pass, recompute=True)


def test_what_autograd_would_refuse_is_not_let_through():
    spec = tiny(encoder=encoder_with(lambda block, x, _: block.up(x).exp().mul_(2)))
    with pytest.raises(RuntimeError, match="inplace operation"):
        at_the_start(spec, one_pass, recompute=True)


def test_a_gradient_of_a_gradient_passes_through():
    def found(model):
        hidden = model.advance(random_ids(2, 9))[0]
        (slope,) = torch.autograd.grad(
            hidden.sin().sum(), model.embedding.weight, create_graph=True
        )
        slope.square().sum().backward()
        return gradients(model)

    assert_same_when_recomputed(previous, found)
