import math

import attrs
import pytest
import torch

import lmloom
from lmloom_regularizers.dropout import Dropout, WeightDrop
from lmloom_regularizers.norms import BatchNorm, LayerNorm
from lmloom_regularizers.penalties import Entropy, LabelSmoothing, WeightDecay
from support import ENCODERS, gradients, random_ids, scrambled, tiny, train
from tasks import task


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_dropout_zeroes_its_share_and_rescales_the_rest(rate):
    torch.manual_seed(0)
    drop, x = Dropout(rate=rate).build("output", 99), torch.ones(31, 33, 99, requires_grad=True)
    y = drop(x, lmloom.Layout())
    assert y.eq(0).float().mean().item() == pytest.approx(rate, abs=0.005)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(drop(x, lmloom.Layout()), y)
    assert drop.eval()(x, lmloom.Layout()) is x


@pytest.mark.parametrize(
    ("sites", "outer", "inner"), [(None, 1, 1), (("hidden",), 0, 1), ((), 0, 0)]
)
def test_dropout_goes_where_it_is_told(encoder, sites, outer, inner):
    model = lmloom.build(tiny(encoder=encoder, regularizer=[Dropout(sites=sites)]))
    assert len(model.embedding_site) == len(model.output_site) == outer
    assert any(hasattr(module, "rate") for module in model.encoder.modules()) == inner


def test_dropout_can_keep_one_mask_across_time():
    y = Dropout(rate=0.5, across_time=True).build("output", 64)(
        torch.ones(2, 5, 64), lmloom.Layout()
    )
    assert torch.equal(y, y[:, :1].expand_as(y))
    assert not torch.equal(y[0], y[1])


@pytest.mark.parametrize(
    ("name", "dropped"), [("lstm", "weight_hh_l0"), ("transformer", "up.weight")]
)
def test_weight_drop_zeroes_weights_for_one_training_pass(name, dropped):
    model = scrambled(tiny(encoder=ENCODERS[name], regularizer=[WeightDrop(rate=0.5)]))
    batch = lmloom.Batch.from_ids(random_ids(4, 17))
    expected = model(batch)
    model.train()(batch).total.backward()
    idle = {n: p.grad.eq(0).float().mean().item() for n, p in model.encoder.named_parameters()}
    assert all(share == pytest.approx(0.5, abs=0.1) for n, share in idle.items() if dropped in n)
    assert not any(share for n, share in idle.items() if "weight_ih" in n or "norm" in n)
    assert model.eval()(batch) == expected


def test_weight_decay_adds_half_the_squared_norm_of_the_matrices():
    weights = [
        lmloom.Weight("w", torch.tensor([[3.0, 4]]), "hidden"),
        lmloom.Weight("b", torch.ones(2), "vector"),
    ]
    assert WeightDecay(strength=0.1).weight_penalty(weights).item() == pytest.approx(1.25)


@pytest.mark.parametrize("target", [torch.tensor([0]), torch.tensor([[1.0, 0, 0]])])
def test_label_smoothing_by_hand(target):
    logits, targets = torch.tensor([[0.7, 0.2, 0.1]]).log(), LabelSmoothing().retarget(target, 3)
    loss = lmloom.get("projection", "softmax")().loss(logits, targets)
    assert loss.item() == pytest.approx(0.4633, abs=5e-5)


@pytest.mark.parametrize("projection", ["softmax", "sparsemax"])
def test_label_smoothing_ignores_padding_and_vanishes_with_epsilon(projection):
    def loss(batch, *regularizers):
        return scrambled(tiny(projection=projection, regularizer=regularizers)).train()(batch).mean

    ids = random_ids(1, 10)
    short = lmloom.Batch.from_ids(ids[:, :6])
    padded = lmloom.Batch(ids=ids[:, :-1], targets=ids[:, 1:], real=torch.arange(9)[None] < 5)
    torch.testing.assert_close(loss(padded, LabelSmoothing()), loss(short, LabelSmoothing()))
    torch.testing.assert_close(loss(short, LabelSmoothing(epsilon=1e-9)), loss(short))
    assert loss(short, LabelSmoothing()) != loss(short)


def test_entropy_is_subtracted_and_a_zero_adds_nothing_to_it_or_its_gradient():
    log_probs = torch.tensor([[0.5, 0.5, 0]]).log().requires_grad_()
    penalty = Entropy(strength=2).prediction_penalty(log_probs)
    penalty.backward()
    assert penalty.item() == pytest.approx(-2 * math.log(2))
    assert log_probs.grad[0].tolist() == pytest.approx([1 - math.log(2), 1 - math.log(2), 0])


def test_layer_norm_works_across_one_positions_features():
    y = LayerNorm().build("output", 2)(torch.tensor([[[1.0, 3], [10, -10]]]), lmloom.Layout())
    assert y.flatten().tolist() == pytest.approx([-1, 1, 1, -1], abs=1e-4)


def test_batch_norm_uses_the_real_positions_so_far_and_then_their_averages():
    x = 100 + torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    real = torch.arange(4) < torch.tensor([[4], [2], [3]])
    norm = BatchNorm(momentum=1).build("output", 5)
    y = norm(x.masked_fill(~real[..., None], 999), lmloom.Layout(real=real))
    for t in range(4):
        seen = x[:, : t + 1][real[:, : t + 1]]
        expected = (x[0, t] - seen.mean(0)) / (seen.var(0, correction=0) + 1e-3).sqrt()
        torch.testing.assert_close(y[0, t], expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(norm.eval()(x[:1, 3:], lmloom.Layout())[0, 0], y[0, 3])


@pytest.mark.parametrize("projection", ["softmax", "sparsemax"])
def test_penalties_on_no_tokens_are_zero(projection):
    spec = tiny(projection=projection, regularizer=["label-smoothing", "entropy"])
    model, batch = scrambled(spec).train(), lmloom.Batch.from_ids(random_ids(2, 6))
    loss = model(attrs.evolve(batch, scored=torch.zeros(2, 5, dtype=torch.bool))).mean
    loss.backward()
    assert loss.item() == 0
    assert not any(gradient.any() for gradient in gradients(model).values())


PREFIX = {"direction": "prefix"}


def batch_norm(*sites):
    return {"type": "batch-norm", "sites": sites}


@pytest.mark.parametrize(
    "norms",
    [
        [batch_norm("embedding", "hidden")],
        [batch_norm("hidden")],
        [batch_norm("embedding"), batch_norm("output")],
    ],
)
def test_batch_statistics_on_both_sides_of_a_prompt_are_refused(norms):
    with pytest.raises(lmloom.SpecError, match="own future"):
        lmloom.check(task("pairs", regularizer=norms))


@pytest.mark.parametrize(("site", "layers"), [("embedding", 2), ("output", 2), ("hidden", 1)])
def test_on_one_side_they_leak_nothing(site, layers):
    spec = tiny(encoder=PREFIX | {"layers": layers}, regularizer=[batch_norm(site)])
    model, ids = scrambled(spec | {"data": None}).train(), random_ids(2, 8)
    changed, layout = ids.clone(), lmloom.Layout(prefix=torch.tensor([1, 5]))
    changed[0, 3:] = 0
    before, after = (model.advance(each, None, layout)[0][0, :3] for each in (ids, changed))
    torch.testing.assert_close(before, after)


def test_a_run_opens_though_its_spec_is_refused_by_now(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lmloom.get("regularizer", "batch-norm"), "conflicts", lambda *_: ())
        model = train(task("pairs", regularizer=[batch_norm("hidden")], train={"steps": 1}), "run")
    assert lmloom.load("run", device="cpu").score("one") == model.score("one")
