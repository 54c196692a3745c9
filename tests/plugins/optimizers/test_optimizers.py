import copy

import pytest
import torch
from torch import nn

import lmloom
from lmloom_optimizers.optimizers import SGD, Adam, AdamW, Muon, RMSprop, orthogonalise
from lmloom_optimizers.schedules import Constant, Cosine, Linear, OnPlateau
from support import NORMS, python, scrambled, tiny, train


def after_steps(parameters, optimizers):
    generator = torch.Generator().manual_seed(0)
    for _ in range(5):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    return parameters


def test_adamw_equals_torchs():
    ours = [nn.Parameter(torch.ones(3, 4)), nn.Parameter(torch.ones(4))]
    theirs = copy.deepcopy(ours)
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
    weights = [lmloom.Weight("w", ours[0], "hidden"), lmloom.Weight("b", ours[1], "vector")]
    groups = [{"params": theirs[:1]}, {"params": theirs[1:], "weight_decay": 0}]
    torch.testing.assert_close(
        after_steps(ours, AdamW(**options).build(weights)),
        after_steps(theirs, [torch.optim.AdamW(groups, **options)]),
    )


def test_adamw_has_rates_of_its_own_for_the_embedding_and_the_output():
    weights = lmloom.build(tiny()).weights()
    (optimizer,) = AdamW(lr=0.01, embedding_scale=8, output_scale=2).build(weights)
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    expected = {"embedding": 0.08, "output": 0.02, "hidden": 0.01, "vector": 0.01}
    assert {(weight.role, rates[weight.parameter]) for weight in weights} == {*expected.items()}


def test_muon_equals_torchs_to_its_half_precision():
    ours = [nn.Parameter(torch.ones(shape)) for shape in [(8, 24), (24, 8), (8, 24)]]
    theirs = copy.deepcopy(ours)
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.2}
    weights = [lmloom.Weight("w", parameter, "hidden") for parameter in ours]
    torch.testing.assert_close(
        after_steps(ours, Muon(iterations=5, **options).build(weights)),
        after_steps(theirs, [torch.optim.Muon(theirs, ns_steps=5, **options)]),
        atol=0.01,
        rtol=0,
    )


@pytest.mark.parametrize("shape", [(2, 6, 20), (2, 20, 6)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_their_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    values = u.mT @ orthogonalise(matrices, 5) @ vh.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=1e-4, rtol=0)
    assert 0.6 < diagonal.min() <= diagonal.max() < 1.3


@pytest.mark.parametrize("iterations", [1, 4, 5, 9])
@pytest.mark.parametrize("shape", [(96, 24), (24, 96), (24, 36)])
def test_each_singular_value_goes_through_the_polynomial_however_small_it_is(shape, iterations):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    u, _, vh = torch.linalg.svd(noise, full_matrices=False)
    values = torch.logspace(0, -5, 24, dtype=torch.float64)
    found = orthogonalise((u * values @ vh).float()[None], iterations)[0]
    values /= values.norm()
    for _ in range(iterations):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    error = (found - u * values @ vh).norm() / values.norm()
    assert error < (1e-4 if iterations <= 4 else 1e-2)


@pytest.mark.parametrize(
    "part", [AdamW(weight_decay=0.1), Muon(weight_decay=0.1)], ids=["adamw", "muon"]
)
@pytest.mark.parametrize("tie", [False, True])
def test_decay_shrinks_each_matrix_once_and_spares_gains_and_biases(encoder, part, tie):
    model = scrambled(tiny(encoder=encoder, model={"tie": tie}))
    before, optimizers = copy.deepcopy(model.state_dict()), part.build(model.weights())
    rates = [(p, g["lr"]) for o in optimizers for g in o.param_groups for p in g["params"]]
    assert len(rates) == len(dict(rates)) == len(before)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for optimizer in optimizers:
        optimizer.step()
    for name, parameter in model.named_parameters():
        factor = 1 - 0.1 * dict(rates)[parameter] if parameter.ndim > 1 else 1
        torch.testing.assert_close(parameter.detach(), before[name] * factor)


def test_one_rate_scales_all_of_muon():
    optimizers = Muon(lr=0.01, embedding_scale=3).build(lmloom.build(tiny()).weights())
    rates = [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]
    assert rates == pytest.approx([0.01, 0.03, 0.002, 0.002])


@pytest.mark.parametrize("warmup", [4, 0.4])
def test_the_linear_schedule(warmup):
    schedule = Linear(warmup=warmup, decay=0.4, floor=0.2)
    factors = [schedule.factor(step, 10, []) for step in range(10)]
    assert factors == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 1, 0.8, 0.6, 0.4])


@pytest.mark.slow
def test_training_and_resuming_never_import_the_compiler():
    code = f"""
import sys, lmloom
for steps in (2, 4):
    lmloom.train({tiny()}, "run", overrides={{"train.steps": steps}}, resume=True)
print("torch._dynamo" in sys.modules)
"""
    assert python("-c", code) == "False\n"


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (SGD(lr=0.1, momentum=0), -0.1 * (1 + 3)),
        (SGD(lr=0.1, momentum=0.5), -0.1 * (1 + 3.5)),
        (RMSprop(lr=0.1, alpha=0.75), -0.1 * (1 / 0.25**0.5 + 3 / (0.1875 + 2.25) ** 0.5)),
        (Adam(lr=0.1, betas=(0.5, 0.5)), -0.1 * (1 + (1.75 / 0.75) / (4.75 / 0.75) ** 0.5)),
    ],
)
def test_two_steps_by_hand(part, expected):
    parameter = nn.Parameter(torch.zeros(1))
    (optimizer,) = part.build([lmloom.Weight("w", parameter, "hidden")])
    for gradient in (1.0, 3.0):
        parameter.grad = torch.tensor([gradient])
        optimizer.step()
    assert parameter.item() == pytest.approx(expected, rel=1e-5)


def test_a_step_of_gd_follows_the_gradient_of_all_the_data():
    lines = ["a", "bb", "a third", "dddd", "the fifth"]
    data = {"documents": "line", "stream": False, "validation": 0}
    options = {"steps": 1, "batch_size": 2, "clip": 0}
    spec = tiny("\n".join(lines), data=data, optimizer={"type": "gd", "lr": 0.5}, train=options)
    spec["model"]["bias"] = False
    fresh = lmloom.build(spec)
    losses = [
        fresh(lmloom.Batch.from_ids(torch.tensor([[256, *line.encode(), 256]]))) for line in lines
    ]
    (sum(loss.total for loss in losses) / sum(loss.terms for loss in losses)).backward()
    torch.testing.assert_close(train(spec).head.weight, -0.5 * fresh.head.weight.grad)
    assert train(spec, overrides={"train.epochs": 3}).summary["steps"] == 3


def test_the_other_schedules():
    def factors(schedule, losses=()):
        return [schedule.factor(step, 4, losses) for step in range(4)]

    assert factors(Constant(warmup=2)) == [0.5, 1, 1, 1]
    assert factors(Cosine(floor=0.2)) == pytest.approx([1, 0.8828, 0.6, 0.3172], abs=1e-4)
    assert factors(OnPlateau(cut=0.5), [3, 2, 2, 1, 1.5])[0] == 0.25
    assert factors(OnPlateau(cut=0.5, patience=2), [3, 4, 2, 4, 4, 4])[0] == 0.5


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_decay_spares_the_gains_and_biases_that_regularizers_add(any_encoder, name):
    model = scrambled(tiny(encoder=any_encoder, regularizer=NORMS))
    before = copy.deepcopy(model.state_dict())
    optimizers = lmloom.get("optimizer", name)(weight_decay=0.5).build(model.weights())
    grouped = [id(p) for each in optimizers for group in each.param_groups for p in group["params"]]
    assert sorted(grouped) == sorted(map(id, model.parameters()))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for optimizer in optimizers:
        optimizer.step()
    for key, parameter in model.named_parameters():
        assert torch.equal(parameter, before[key]) == (parameter.ndim == 1), key
