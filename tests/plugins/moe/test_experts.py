import functools
import json
import math
from pathlib import Path

import attrs
import pytest
import tomli_w
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lmloom
from support import (
    COMPILES,
    DROPOUT,
    LINES,
    SGD,
    assert_resumes_exactly,
    assert_same_weights,
    gradients,
    random_ids,
    scrambled,
    slow,
    tiny,
    train,
)
from team import assert_alike, run_together

MoE = lmloom.get("feed_forward", "moe")
WIDTH = 12
UNEVEN = "a\nbcdefghijklm\nno\npqrst\n" * 9


def with_moe(options=(), text=None, **tables):
    encoder = {"feed_forward": {"type": "moe", **dict(options)}} | tables.pop("encoder", {})
    return tiny(text, encoder=encoder, **tables)


def block(**options):
    """A mixture in which every weight matters."""
    torch.manual_seed(0)
    module = MoE(**options).build(lmloom.Blueprint(width=WIDTH, context=8, vocab_size=5))
    for tensor in module.state_dict().values():
        tensor.normal_(std=0.3)
    return module


def biases(model):
    return torch.stack([layer.feed_forward.router.bias for layer in model.encoder.layers])


# What it computes


def token_by_token(module, options, x):
    """The oracle: each token alone, with its experts chosen by sorting lists."""

    def network(expert, token):
        return expert.down.weight @ (expert.up.weight @ token).relu() ** 2

    outputs = []
    for token in x.flatten(0, 1):
        logits, bias = module.router.weight @ token, module.router.bias
        bias = 0 if bias is None else bias
        if options.routing == "sigmoid":
            scores, merits = logits.sigmoid(), logits.sigmoid() + bias
        else:
            scores, merits = logits.softmax(0), logits + bias
        chosen = sorted(range(options.experts), key=lambda n: -merits[n].item())[: options.active]
        divisor = sum(scores[n] for n in chosen) if options.normalise else 1
        mixed = sum(scores[n] / divisor * network(module.experts[n], token) for n in chosen)
        shared = network(module.shared, token) if options.shared else 0
        outputs.append(options.scale * mixed + shared)
    return torch.stack(outputs).view_as(x)


@given(
    st.fixed_dictionaries(
        {
            "experts": st.integers(3, 9),
            "active": st.integers(1, 3),
            "shared": st.integers(0, 2),
            "routing": st.sampled_from(["sigmoid", "softmax"]),
            "normalise": st.booleans(),
            "scale": st.sampled_from([1.0, 2.5]),
            "balance": st.sampled_from(["bias", "loss"]),
        }
    )
)
def test_outputs_and_gradients_are_those_of_each_token_alone(options):
    module = block(**options).double()
    x = torch.randn(2, 3, WIDTH, dtype=torch.float64, requires_grad=True)
    found = []
    for outputs in (module(x, lmloom.Layout()), token_by_token(module, MoE(**options), x)):
        module.zero_grad()
        x.grad = None
        outputs.sin().sum().backward()
        found.append((outputs, x.grad, gradients(module)))
    torch.testing.assert_close(*found)


def test_an_expert_takes_every_token_that_chooses_it():
    module, x = block(experts=4, active=1, shared=0), torch.randn(8, 50, WIDTH)
    module.router.bias[2] = 10
    wanted = (x @ module.router.weight[2]).sigmoid()[..., None] * module.experts[2](x)
    torch.testing.assert_close(module(x, lmloom.Layout()), wanted)


FAMILIES = {
    "qwen3_moe": (
        "Qwen3MoeSparseMoeBlock",
        {"num_experts": 8, "norm_topk_prob": False},
        {"shared": 0, "routing": "softmax", "normalise": False, "balance": "loss", "scale": 1.0},
    ),
    "qwen3_next": (
        "Qwen3NextSparseMoeBlock",
        {"num_experts": 8, "norm_topk_prob": True, "shared_expert_intermediate_size": 9},
        {"shared_expansion": 0.75, "shared_gate": True, "routing": "softmax", "balance": "loss"}
        | {"scale": 1.0},
    ),
    "deepseek_v3": (
        "DeepseekV3MoE",
        {"n_routed_experts": 12, "n_shared_experts": 2, "n_group": 4, "topk_group": 2}
        | {"routed_scaling_factor": 2.5, "norm_topk_prob": True},
        {"experts": 12, "shared": 2, "groups": 4, "active_groups": 2, "scale": 2.5},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_outputs_of_transformers(family):
    transformers = pytest.importorskip("transformers")
    name, settings, options = FAMILIES[family]
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": 6, "num_experts_per_tok": 3}
    config = transformers.AutoConfig.for_model(family, **sizes, **settings)
    code = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    swiglu = {"experts": 8, "active": 3, "expansion": 0.5, "activation": "silu", "gated": True}
    ours, theirs = block(**swiglu | options), getattr(code, name)(config)

    weights = {
        "gate.weight": ours.router.weight,
        "experts.gate_up_proj": torch.stack(
            [torch.cat([expert.gate.weight, expert.up.weight]) for expert in ours.experts]
        ),
        "experts.down_proj": torch.stack([expert.down.weight for expert in ours.experts]),
    }
    shared = "shared_experts" if family == "deepseek_v3" else "shared_expert"
    for matrix, linear in ours.shared.named_children() if ours.shared else ():
        weights[f"{shared}.{matrix}_proj.weight"] = linear.weight
    if ours.shared_gate:
        weights["shared_expert_gate.weight"] = ours.shared_gate.weight
    if ours.router.bias is not None:
        weights["gate.e_score_correction_bias"] = ours.router.bias
    theirs.load_state_dict(weights)

    x = torch.randn(4, 25, WIDTH)
    torch.testing.assert_close(ours(x, lmloom.Layout()), theirs(x))


def test_bfloat16_changes_no_choice_of_experts():
    module, x = block(experts=64), torch.randn(2000, WIDTH)
    _, chosen, gates = module.router(x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(module.router(x)[1:], (chosen, gates), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"active": 17}, "active = 17 is more than experts = 16"),
        ({"groups": 3}, "16 experts cannot form 3 groups"),
        ({"active_groups": 2}, "active_groups = 2 is more than groups = 1"),
        ({"groups": 8, "active_groups": 1, "active": 3}, "more than the 2 experts"),
        ({"shared": 0, "shared_gate": True}, "need a shared expert"),
        ({"shared": 0, "shared_expansion": 2.0}, "need a shared expert"),
    ],
)
def test_options_that_cannot_work_together_are_refused(options, message):
    with pytest.raises(lmloom.SpecError, match=message):
        lmloom.build(with_moe(options))


@pytest.mark.parametrize("width", [1, 7])
def test_it_needs_no_options_at_any_width(width):
    encoder = {"type": "transformer", "width": width, "positions": "none", "feed_forward": "moe"}
    assert train(tiny(encoder=encoder, train={"steps": 2})).summary["validation"]["loss"] < 7


# Padding


@pytest.mark.parametrize("balance", ["bias", "loss"])
def test_padding_reaches_no_weight_and_no_penalty(balance):
    module, x = block(balance=balance, shared_gate=True), torch.randn(2, 6, WIDTH)
    real = torch.arange(6) < torch.tensor([[6], [2]])
    with lmloom.testing.reports() as reports:
        outputs = module(x.where(real[..., None], torch.nan), lmloom.Layout(real=real))
    sum((report.value for report in reports), outputs.sum()).backward()
    torch.testing.assert_close(outputs[real], module(x, lmloom.Layout())[real])
    assert all(gradient.isfinite().all() for gradient in gradients(module).values())


def test_a_batch_of_nothing_but_padding_gives_zeros():
    layout = lmloom.Layout(real=torch.zeros(2, 3, dtype=torch.bool))
    with lmloom.testing.reports() as reports:
        outputs = block(balance="loss")(torch.randn(2, 3, WIDTH), layout)
    assert not outputs.any()
    assert [report.value for report in reports] == [0]


def test_a_layout_of_other_inputs_is_refused():
    layout = lmloom.Layout(real=torch.ones(2, 3, dtype=torch.bool))
    with pytest.raises(lmloom.LmloomError, match=r"which of \[4, 3] positions are padding"):
        block()(torch.randn(4, 3, WIDTH), layout)


# Balancing


def test_the_penalty_is_worked_out_within_each_text():
    module = block(experts=2, active=1, routing="softmax", balance="loss", balance_rate=0.3)
    module.router.weight.data = torch.eye(2, WIDTH)
    first = torch.tensor([0.9, 0.8, 0.4, 0.3, 0.1])  # Each token's score for the first expert.
    x = F.pad(torch.stack([first, 1 - first], 1).log(), (0, WIDTH - 2))[None]
    with lmloom.testing.reports() as reports:
        module(x, lmloom.Layout(documents=torch.tensor([[4, 4, 4, 0, 0]])))
    texts = 2 * (2 / 3 * 0.7 + 1 / 3 * 0.3), 2 * (0 * 0.2 + 1 * 0.8)
    [(name, value, weight)] = reports
    assert (name, weight) == ("balance", 0.3)
    assert value.item() == pytest.approx((3 * texts[0] + 2 * texts[1]) / 5)


@attrs.frozen
class Twice(lmloom.Optimizer):
    """Descent that also looks at the batch from somewhere else, as SAM does."""

    def build(self, weights):
        return torch.optim.SGD([weight.parameter for weight in weights], lr=0.1)

    def step(self, optimizers, backward):
        backward()
        [group] = optimizers[0].param_groups
        kept = [(weight, weight.data, weight.grad) for weight in group["params"]]
        for weight, values, _ in kept:
            weight.data = values.flip(0)
        backward()
        for weight, values, gradient in kept:
            weight.data, weight.grad = values, gradient
        optimizers[0].step()


@pytest.mark.parametrize(
    "tables",
    [{}, {"train": {"recompute": True}}, {"train": {"batch_size": 1}}, {"optimizer": Twice()}],
    ids=["plain", "recomputed", "accumulated", "twice"],
)
def test_the_bias_steps_against_the_loads_of_the_whole_batch(tables):
    model = scrambled(with_moe({"experts": 6, "balance_rate": 0.25}, **SGD | tables)).train()
    ids, inputs = random_ids(3, 9).tolist(), []
    batch = lmloom.Batch.from_rows([ids[0], ids[1][:3], ids[2][:6]])  # 15 tokens make 30 visits.
    moe = model.encoder.layers[1].feed_forward
    with moe.register_forward_pre_hook(lambda _, given: inputs.append(given[0])), torch.no_grad():
        model(batch)
    chosen = (inputs[0][batch.real_mask] @ moe.router.weight.T).topk(2).indices
    loads = chosen.flatten().bincount(minlength=6)
    with lmloom.testing.training(model) as step:
        step(batch)
    assert moe.router.bias.tolist() == (0.25 * (5 - loads).sign()).tolist()


@pytest.mark.parametrize("balance", ["bias", "loss"])
@pytest.mark.parametrize(
    "tables",
    [{"train": {"batch_size": 2}}, {"data": LINES | {"pack": True}}],
    ids=["accumulated", "packed"],
)
def test_training_is_the_same_however_a_batch_is_laid_out(balance, tables):
    options, ids = {"experts": 4, "balance": balance, "balance_rate": 0.1}, random_ids(5, 12)
    rows = [row[:size] for row, size in zip(ids.tolist(), [12, 3, 5, 2, 7], strict=True)]
    whole = {"data": LINES | {"pack": False}, "train": {"batch_size": 5}, **SGD}
    models = [scrambled(with_moe(options, **whole | own)).train() for own in ({}, tables)]
    for model in models:
        with lmloom.testing.training(model) as step:
            step(lmloom.Batch.from_rows(rows))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("balance", "rate"), [("bias", 0.05), ("loss", 1.0)])
def test_balancing_evens_out_the_loads(balance, rate):
    options = {"experts": 4, "active": 1, "balance": balance, "balance_rate": rate}
    model = scrambled(with_moe(options, encoder={"layers": 1}, optimizer="sgd")).train()
    moe, chosen = model.encoder.layers[0].feed_forward, []
    model.embedding.weight.data[:, 0] += 2  # All tokens share a feature that one expert likes.
    moe.router.weight.data[0, 0] += 0.5
    moe.router.register_forward_hook(lambda _, __, routing: chosen.append(routing[1]))
    with lmloom.testing.training(model) as step:
        for _ in range(20):
            step(lmloom.Batch.from_ids(random_ids(16, 17)))
    assert (chosen[0] == 0).float().mean() > 0.4
    assert chosen[-1].flatten().bincount().max() / 256 < 0.33


def test_using_a_model_leaves_the_bias_alone():
    model = train(with_moe())
    before = biases(model)
    assert before.any()
    model.evaluate()
    model.generate("the", max_tokens=5)
    model.after_update()
    assert biases(model).equal(before)


def aligned(objective, balance, lr):
    """A run of one step on preferences, and the model that it starts from."""
    options = {"experts": 4, "balance": balance, "balance_rate": 0.5}
    start = scrambled(with_moe(options))
    start.save("start")
    rows = [{"prompt": "the", "chosen": " dog", "rejected": " cat"}] * 4
    data = {"type": "preferences", "train": {"text": "\n".join(map(json.dumps, rows))}}
    spec = {"model": {"from": "start"}, "data": data | {"validation": 0}, "objective": objective}
    spec |= {"optimizer": {"type": "sgd", "lr": lr}, "train": {"steps": 1, "batch_size": 2}}
    return train(spec), start


GRPO = {"type": "grpo", "reward": lambda _, answers: [0] * len(answers), "max_tokens": 2}


@pytest.mark.parametrize("objective", ["dpo", slow(GRPO), slow(GRPO | {"type": "ppo"})])
def test_alignment_logs_the_true_loads_and_leaves_the_bias(objective):
    model, start = aligned(objective, "bias", 0.01)
    row = model.history[0]
    assert sum(row["loads_0"]) == pytest.approx(4, abs=0.01)
    assert row["max_load"] > 1
    assert biases(model).equal(biases(start))


def test_alignment_keeps_the_penalty_on_uneven_loads():
    model, _ = aligned("dpo", "loss", 1e-9)
    row = model.history[0]  # Each of two layers adds half of its figure to a first loss of ln 2.
    assert row["loss"] == pytest.approx(math.log(2) + row["balance"], abs=1e-4)


def test_a_warning_names_the_bias_that_a_fine_tune_leaves_behind():
    with_bias = lmloom.build(with_moe())
    with_bias.save("start")
    spec = {"model": {"from": "start"}, "encoder": {"feed_forward": {"balance": "loss"}}}
    with pytest.warns(UserWarning, match=r"not used: encoder.layers.\*.feed_forward.router.bias$"):
        lmloom.build(spec)


def test_the_rehearsal_leaves_the_bias_alone():
    spec = with_moe({"experts": 4}) | {"train": {"budget": "300 tokens", "batch_size": 4}}
    budgeted = train(spec, overrides={"train.device": "cpu", "model.embedding": "learned"})
    planned = lmloom.as_table(budgeted.spec) | {"data": spec["data"]}
    del planned["train"]["budget"]
    assert_same_weights(budgeted, train(planned))


def test_a_run_resumes_with_its_bias_and_its_loads():
    unbroken = assert_resumes_exactly(with_moe(regularizer=DROPOUT, train={"eval_every": 6}))
    loads = [row.get("loads_0") for row in lmloom.read_run("broken")["history"]]
    assert loads == [row.get("loads_0") for row in unbroken.history]


def test_the_history_has_a_list_of_loads_for_each_layer_and_the_terminal_none(capsys):
    model = lmloom.train(with_moe({"experts": 128}, train={"steps": 1}), "run")
    row = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    layers = [row["loads_0"], row["loads_1"]]
    for loads, bias in zip(layers, biases(model), strict=True):
        assert len(loads) == sum(loads) == 128  # 64 tokens make 128 visits, so 1 is an even load.
        assert (1 - torch.tensor(loads)).sign().equal(bias.sign())
    assert row["max_load"] == sum(map(max, layers)) / 2
    shown = capsys.readouterr().err
    assert "max_load" in shown
    assert "loads_" not in shown


# What it costs


def test_idle_experts_cost_no_flops():
    def products(feed_forward):
        spec = tiny(encoder={"width": 24, "layers": 1, "feed_forward": feed_forward}, **SGD)
        rows = lmloom.cost(spec, context=2)["modules"]
        return sum(row["flops_per_token"] for row in rows if row["name"].endswith("down"))

    by_hand = 6 * 24 * 96  # A token takes six FLOPs for each weight that it meets.
    assert products({"type": "mlp", "expansion": 4}) == by_hand
    assert products({"type": "moe", "experts": 40}) == pytest.approx(by_hand)
    gated = {"type": "moe", "active": 4, "shared": 0, "gated": True}
    assert products(gated) == pytest.approx(by_hand * 2 / 3)  # It has three maps for two.


@pytest.mark.slow
def test_parameters_are_given_as_total_and_active(cli):
    spec = with_moe({"experts": 12, "expansion": 1.0}, data={"train": "input.txt"}, **SGD)
    Path("moe.toml").write_text(tomli_w.dumps(spec))
    total = sum(weight.numel() for weight in lmloom.build(spec).parameters())
    sizes = {"parameters": total, "active_parameters": total - 2 * 10 * 2 * 16 * 16}
    [cost] = cli("inspect", "cost", "moe.toml", "--context", 2, "--json")  # Most experts are idle.
    assert cost["training_parameters"] == 0
    [summary] = cli("train", "moe.toml", "--out", "run", "--json")
    [checked], [compared] = cli("check", "moe.toml", "--json"), cli("compare", "run", "--json")
    for found in (cost, summary, checked, lmloom.read_run("run"), compared["arms"][0]):
        assert {key: found[key] for key in sizes} == sizes
    for command in (["check", "moe.toml"], ["compare", "run"]):
        assert f"({sizes['active_parameters']:,} active)" in cli(*command)
    assert "experts.*.up" in cli("inspect", "cost", "moe.toml", "--context", 2)


class Alternating(nn.Module):
    """Even places go through one map, and odd ones through another with the same bias."""

    def __init__(self, width, share):
        super().__init__()
        self.even, self.odd = nn.Linear(width, width), nn.Linear(width, width)
        self.odd.bias = self.even.bias
        self.even.active_share = self.odd.active_share = share


def test_any_module_can_declare_the_share_of_tokens_that_use_it():
    @attrs.frozen
    class Part(lmloom.Part):
        kind = "feed_forward"
        share: float

        def build(self, blueprint):
            return Alternating(blueprint.width, self.share)

    summary = lmloom.build(tiny(encoder={"feed_forward": Part(0.5)})).summary
    assert summary["parameters"] - summary["active_parameters"] == 2 * 16 * 16
    with pytest.raises(lmloom.LmloomError, match=r"even\.active_share must be above 0"):
        _ = lmloom.build(tiny(encoder={"feed_forward": Part(2)})).summary


# With other parts


def test_lora_adapts_the_experts_and_leaves_the_routing():
    base = train(with_moe({"experts": 4, "shared_gate": True}), "base")
    spec = {key: tiny()[key] for key in ("data", "train")}
    tuned = train(spec | {"model": {"from": "base"}, "adapter": [{"type": "lora", "rank": 2}]})
    assert "loads_1" in tuned.history[0]

    merged, before = tuned.merged_weights(), base.state_dict()
    for name in (name for name in before if ".feed_forward." in name):
        is_routing = "router" in name or "shared_gate" in name
        assert merged[name].equal(before[name]) == is_routing, name
    base.load_state_dict(merged)
    assert base.score("the dog").log_prob == pytest.approx(tuned.score("the dog").log_prob, 1e-5)


@COMPILES
@pytest.mark.parametrize(
    "options", [slow({}), slow({"recompute": True}), slow({"precision": "bfloat16"})], ids=str
)
def test_compiling_changes_nothing(options, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("torch.compile", functools.partial(torch.compile, backend="aot_eager"))
    spec = with_moe({"experts": 4}, **SGD, train=options)
    compiled = train(spec, overrides={"train.compile": True})  # Giving up would be a warning.
    torch.testing.assert_close(compiled.state_dict(), train(spec).state_dict(), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_two_processes_train_the_model_of_one():
    """The rows are few and short, so some experts are idle in one process and some in both."""
    specs = {
        f"{balance}-{rows}": with_moe(
            {"balance": balance},
            UNEVEN,
            **SGD,  # With its momentum, no gradient differs from a gradient of 0.
            data=LINES,
            train={"batch_size": rows, "accumulate": accumulate},
        )
        for balance, rows, accumulate in [("bias", 1, 1), ("bias", 3, 3), ("loss", 3, 1)]
    }
    jobs = [
        (f"{name}-{way}", spec | {"train": spec["train"] | {"parallel": way}}, False)
        for name, spec in specs.items()
        for way in ("ddp", "fsdp")
    ]
    run_together(jobs)
    for name, spec in specs.items():
        expected = train(spec)
        assert 0 in expected.history[0]["loads_0"]
        for way in ("ddp", "fsdp"):
            assert_alike(f"{name}-{way}", expected)
            first = lmloom.read_run(f"{name}-{way}")["history"][0]
            assert first["loads_0"] == expected.history[0]["loads_0"]
