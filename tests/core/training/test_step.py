"""One step: its gradients, its optimizers, and that it never waits for a GPU."""

import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import lmloom
from lmloom._training.step import Step
from support import DROPOUT, gradients, random_ids, scrambled, sentences, slow, tiny, train


class Penalised(lmloom.Regularizer):
    sites = ("output",)

    def build(self, site, width):
        return MeanSquare()

    def weight_penalty(self, weights):
        return 0.01 * sum(weight.parameter.square().sum() for weight in weights)


class MeanSquare(nn.Module):
    def forward(self, x, layout):
        lmloom.report(
            "size", (x if layout.real is None else x[layout.real]).square().mean(), weight=0.3
        )
        return x


@pytest.mark.parametrize("accumulate", [1, 2])
def test_every_token_weighs_the_same_however_a_batch_is_split(encoder, accumulate):
    options = {"accumulate": accumulate, "batch_size": 2 // accumulate, "clip": 0}
    model = scrambled(
        tiny(encoder=encoder, regularizer=[Penalised()], model={"context": 100}, train=options)
    )
    model = model.double().train()
    rows = [random_ids(10), random_ids(100)]
    total = 0
    for row in rows:
        hidden = model.advance(torch.cat([torch.tensor([256]), row[:-1]])[None])[0][0]
        total += (
            -model.log_probs(hidden)[range(len(row)), row].sum()
            + 0.3 * hidden.square().mean(-1).sum()
        )
    (total / 110 + 0.01 * sum(p.square().sum() for p in model.parameters())).backward()
    expected = gradients(model)

    batch = lmloom.Batch.from_rows([[256, *row.tolist()] for row in rows])
    Step(lmloom.Replica(model)).compute_gradients(batch)
    torch.testing.assert_close(gradients(model), expected)


def test_accumulating_trains_as_one_large_batch_does(encoder):
    large, small = (
        train(tiny(encoder=encoder, train={"batch_size": size, "accumulate": 8 // size}))
        for size in (8, 2)
    )
    assert small.summary["validation"] == pytest.approx(large.summary["validation"], rel=1e-3)


def test_a_penalty_is_logged_and_stays_out_of_held_out_figures():
    model = train(tiny(regularizer=[Penalised()]))
    assert model.history[0]["size"] == pytest.approx(1, abs=0.05)  # after a layer norm
    plain = lmloom.build(tiny())
    plain.load_state_dict(model.state_dict())
    assert plain.evaluate() == model.summary["validation"]


def test_clipping_bounds_the_gradient():
    model = scrambled(tiny(train={"clip": 0.01})).train()
    Step(lmloom.Replica(model)).compute_gradients(lmloom.Batch.from_ids(random_ids(2, 9)))
    norm = torch.cat([g.flatten() for g in gradients(model).values()]).norm()
    assert norm.item() == pytest.approx(0.01, rel=1e-3)


def test_the_rate_follows_the_schedule():
    schedule = {"type": "linear", "warmup": 2, "decay": 0.5}
    spec = tiny(optimizer={"type": "adamw", "lr": 0.01}, schedule=schedule, train={"eval_every": 1})
    rates = [row["lr"] for row in train(spec).history if "lr" in row]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.02 / 3, 0.01 / 3])


class Replaying(lmloom.Optimizer):
    """Asks for each gradient twice, declines the schedule, and validates with zero weights."""

    scheduled = False

    def build(self, weights):
        return [torch.optim.SGD([weight.parameter for weight in weights], lr=0.5)]

    def step(self, optimizers, backward):
        first = backward()
        assert backward() == first
        optimizers[0].step()

    def kept_weights(self, optimizers):
        return {p: torch.zeros_like(p) for p in optimizers[0].param_groups[0]["params"]}


def test_an_optimizer_may_replay_decline_the_schedule_and_swap_weights(encoder):
    model = train(tiny(encoder=encoder, optimizer=Replaying()), "run")
    assert {row["lr"] for row in model.history if "lr" in row} == {0.5}
    assert model.evaluate()["perplexity"] == pytest.approx(257)
    latest = lmloom.load("run", checkpoint="latest", parts=[Replaying])
    assert latest.evaluate({"text": sentences(5)})["perplexity"] < 100


def test_an_optimizer_that_forgets_a_weight_is_refused():
    class Forgetful(Replaying):
        def build(self, weights):
            return super().build(weights[1:])

    with pytest.raises(lmloom.LmloomError, match=r"embedding\.weight once, not 0 times"):
        train(tiny(optimizer=Forgetful()))


def test_bfloat16_trains_close_to_float32(encoder):
    exact, mixed = (
        train(tiny(encoder=encoder, train={"precision": precision})).summary["validation"]["loss"]
        for precision in ("float32", "bfloat16")
    )
    assert mixed != exact
    assert mixed == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize("optimizer", [slow("sgd"), "adamw", "muon"])
def test_a_step_off_the_cpu_needs_no_cpu_tensor_and_reads_no_value(encoder, optimizer, monkeypatch):
    """Fake tensors refuse to mix devices, and have no values for the host to wait for."""
    for name in ("random_state", "set_random_state"):
        monkeypatch.setattr(f"lmloom._training.step.{name}", lambda *_: None)
    monkeypatch.setattr("torch.autocast", lambda *_, **__: torch.enable_grad())  # meta has none
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None
    )
    regularizers = [*DROPOUT, *({"type": t} for t in ("label-smoothing", "weight-decay"))]
    model = lmloom.build(tiny(encoder=encoder, optimizer=optimizer, regularizer=regularizers))
    model.to("meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        batch = lmloom.Batch.from_ids(torch.zeros(4, 17, dtype=torch.long, device="meta"))
        Step(lmloom.Replica(model)).update(batch)
        with pytest.raises(RuntimeError, match="device"):
            model.head.bias + torch.zeros(257)
    assert all(parameter.grad.is_meta for parameter in model.parameters())
