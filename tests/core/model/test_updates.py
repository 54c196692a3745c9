"""The roles of weights, clocks, and what follows each update."""

import attrs
import pytest
import torch
from torch import nn

import lmloom
from manual_parts import install, using
from support import (
    COMPILES,
    SGD,
    assert_resumes_exactly,
    interrupt,
    next_log_probs,
    random_ids,
    sentences,
    slow,
    tiny,
    train,
)


@attrs.frozen
class AtOutput(lmloom.Regularizer):
    """Puts any module at the output."""

    sites = ("output",)

    def build(self, site, width):
        return self.module(width)


def holding(module, **tables):
    part = attrs.frozen(type("Holding", (AtOutput,), {"module": staticmethod(module)}))
    return tiny(regularizer=[part()], **tables)


def from_run(run, **tables):
    return {key: tiny()[key] for key in ("data", "train")} | {"model": {"from": run}} | tables


# Roles


def with_roles(**roles):
    def module(width):
        made = nn.Module()
        made.table, made.gain = nn.Parameter(torch.ones(4, 6)), nn.Parameter(torch.ones(6))
        made.router, made.roles = nn.Linear(width, 3, bias=False), roles
        made.register_buffer("count", torch.zeros(2, 2))
        return made

    model = lmloom.build(holding(module))
    return {w.name.removeprefix("output_site.0."): w.role for w in model.weights()}


def test_a_module_names_the_roles_of_its_parameters_and_children():
    assert with_roles()["table"] == "hidden"
    roles = with_roles(table="vector", router="output")
    assert (roles["table"], roles["router.weight"]) == ("vector", "output")
    assert with_roles(**{"router.bias": "vector"})["router.weight"] == "hidden"  # It has none.


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"tabel": "vector"}, 'no parameter "tabel". Did you mean "table"'),
        ({"count": "vector"}, 'no parameter "count"'),
        ({"router.in_features": "vector"}, 'no parameter "router.in_features"'),
        ({"table": "vectors"}, '"vectors" is no role. Did you mean "vector"'),
        ({"gain": "hidden"}, "gain is no matrix"),
    ],
)
def test_a_wrong_name_or_role_is_refused(roles, message):
    with pytest.raises(lmloom.LmloomError, match=message):
        with_roles(**roles)


@attrs.frozen
class Gated(lmloom.Part):
    kind = "feed_forward"

    def build(self, blueprint):
        block = Gate(blueprint.width)
        nn.utils.parametrizations.weight_norm(block.back)
        return block


class Gate(nn.Module):
    roles = {"gate.weight": "vector", "back.weight": "vector"}  # noqa: RUF012

    def __init__(self, width):
        super().__init__()
        self.gate, self.back = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)

    def forward(self, x, layout):
        return self.back(self.gate(x))


@pytest.mark.parametrize("adapters", [[], [{"type": "lora", "targets": ["gate"]}]], ids=len)
def test_a_role_passes_to_the_parameters_that_a_weight_is_worked_out_from(adapters):
    model = lmloom.build(tiny(encoder={"feed_forward": Gated()}, adapter=adapters))
    roles = [w.role for w in model.weights() if ".0.feed_forward." in w.name]
    assert roles == ["vector"] * (2 if adapters else 3)


def test_model_init_leaves_a_table_of_mixing_weights_as_it_was_made():
    install("dense")
    model = lmloom.build(using("dense", model={"init": "normal"}))
    (table,) = (w.parameter for w in model.weights() if w.name.endswith("table"))
    assert table.tolist() == [[0, 1, 0], [0, 0, 1]]


def test_muon_leaves_a_table_of_mixing_weights_to_adam():
    """Adam's first step moves each entry by its rate, and an orthogonal one would not."""
    install("dense")
    model = lmloom.build(
        using("dense", optimizer={"type": "muon", "lr": 0.05, "output_scale": 0.2})
    )
    with torch.no_grad():
        model.output_matrix.normal_()
    (table,) = (w.parameter for w in model.weights() if w.name.endswith("table"))
    before = table.detach().clone()
    with lmloom.testing.training(model) as step:
        step(lmloom.Batch.from_ids(random_ids(4, 9)))
    assert (table - before)[0, 0].abs().item() == pytest.approx(0.05 * 0.2, rel=1e-2)
    assert table[0, 2] == 0  # It has no gradient.


# Clocks


class Timed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.clock, self.seen = lmloom.Clock(), []

    def forward(self, x, layout):
        if not torch.compiler.is_compiling():
            self.seen.append((self.training, round(self.clock.done.item(), 4)))
        return x * (1 + self.clock.done)


def shown(model):
    return next(m.done.item() for m in model.modules() if isinstance(m, lmloom.Clock))


def test_a_clock_shows_the_share_of_the_steps_taken():
    seen = train(holding(Timed, train={"steps": 4, "eval_every": 2})).output_site[0].seen
    assert [done for training, done in seen if training] == [0, 0.25, 0.5, 0.75]
    assert {done for training, done in seen if not training} == {0.5, 1}


def test_the_rehearsal_of_a_budget_leaves_the_clock_at_0():
    spec = holding(Timed) | {"train": {"budget": "256 tokens", "batch_size": 4, "device": "cpu"}}
    seen = train(spec).output_site[0].seen
    assert [done for training, done in seen if training] == [0, 0.25, 0.5, 0.75]


@attrs.frozen
class LikesTheFirst(lmloom.get("objective", "mle")):
    def criterion(self, figures):
        return 0.0


def test_the_best_checkpoint_scores_and_generates_as_it_was_validated():
    install("widening")
    spec = using("widening", objective=LikesTheFirst(), train={"steps": 8, "eval_every": 2})
    held_out = spec["data"]["validation"] = {"text": "a fox yips, and a hen clucks"}
    trained, loaded = train(spec, "run"), lmloom.load("run", parts=[LikesTheFirst])
    assert shown(trained) == shown(loaded) == 0.25
    assert loaded.evaluate(held_out)["loss"] == pytest.approx(trained.summary["validation"]["loss"])
    for done in (0.25, 0):
        for module in loaded.modules():
            if isinstance(module, lmloom.Clock):
                module.done.fill_(done)
        ids = [loaded.tokenizer.bos]
        for _ in range(14):
            ids.append(int(next_log_probs(loaded, ids).argmax()))
        assert [*loaded.generate(max_tokens=14, temperature=0).ids] == ids[1:]


@pytest.mark.slow
def test_a_clock_resumes_exactly_and_never_goes_back():
    install("widening")
    assert_resumes_exactly(using("widening"))
    interrupt(using("widening", train={"steps": 12}), "unbroken", 8, resume=True)
    assert shown(lmloom.load("unbroken", checkpoint="latest")) == 1
    interrupt(from_run("broken"), "tuned", 1)
    assert shown(lmloom.load("tuned", checkpoint="latest")) == shown(lmloom.load("broken")) > 0.5


@pytest.mark.slow
def test_a_budget_of_flops_allows_for_a_window_that_grows():
    install("widening")
    spec = using("widening", model={"context": 128}, data={"train": {"text": sentences(2000)}})
    spec["train"] = {"budget": "1e11 FLOPs", "batch_size": 1, "count_every_step": True}
    plan, run = lmloom.check(spec)["plan"], train(spec, overrides={"train.steps": 20})
    assert plan["flops"] / plan["steps"] == pytest.approx(run.summary["flops"] / 20, rel=0.03)
    assert run.history[0]["flops"] < 0.9 * run.summary["flops"] / 20


@pytest.mark.slow
@COMPILES
def test_a_clock_does_not_make_a_run_compile_again():
    install("widening")
    stats, spec = torch._dynamo.utils.counters["stats"], using("widening", **SGD)
    graphs = []

    class Counting(lmloom.Callback):
        def on_step(self, progress):
            graphs.append(stats["unique_graphs"])

    compiled = train(spec | {"callback": [Counting()]}, overrides={"train.compile": True})
    assert graphs[-1] == graphs[2] > 0
    torch.testing.assert_close(compiled.state_dict(), train(spec).state_dict(), atol=1e-4, rtol=0)


# After each update


class Counting(nn.Module):
    """Tallies the positions that it sees, and keeps the sum of each update."""

    def __init__(self, width):
        super().__init__()
        self.sums = []
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, x, layout):
        lmloom.tally(self.seen, x.new_tensor(len(layout.pick(x))))
        return x

    def after_update(self):
        assert not torch.is_grad_enabled()
        self.sums.append(self.seen.item())


@attrs.frozen
class Tallying(lmloom.Part):
    kind = "feed_forward"

    def build(self, blueprint):
        return Counting(blueprint.width)


@attrs.frozen
class LooksTwice(lmloom.get("optimizer", "sgd")):
    def step(self, optimizers, backward):
        backward()
        super().step(optimizers, backward)


@attrs.frozen
class InHalves(lmloom.get("objective", "mle")):
    def prepare(self, model, batch, done):
        with torch.no_grad():
            model.encode(batch)
        return batch.split(2)


@pytest.mark.parametrize(
    ("tables", "sums"),
    [
        ({"train": {"steps": 2, "batch_size": 2, "accumulate": 2, "recompute": True}}, [64] * 2),
        ({"train": {"steps": 2}, "optimizer": LooksTwice()}, [64] * 2),
        ({"train": {"steps": 2}, "objective": InHalves()}, [32] * 4),
        slow({"train": {"steps": None, "budget": "128 tokens"}}, [64] * 2),
    ],
)
def test_each_update_is_followed_once_and_its_tally_has_each_pass_once(tables, sums):
    spec = tiny(encoder={"feed_forward": Tallying()}, **tables)
    spec["train"] = {key: value for key, value in spec["train"].items() if value}
    model = train(spec, overrides={"train.eval_every": len(sums) * sums[0] // 64})
    assert [m.sums for m in model.modules() if isinstance(m, Counting)] == [sums] * 2


def test_a_loop_of_ones_own_calls_after_update():
    model, batch = lmloom.build(holding(Counting)), lmloom.Batch.from_ids(random_ids(2, 6))
    model(batch)
    [*model.training_losses(batch)]
    model.after_update()
    model.after_update()
    assert model.output_site[0].sums == [20, 0]

    timed = lmloom.build(holding(Timed))
    with pytest.raises(lmloom.LmloomError, match="has a Clock"):
        timed.after_update()
    for done in (7, -1, float("nan")):
        with pytest.raises(lmloom.LmloomError, match="from 0 to 1"):
            timed.after_update(done)
    timed.after_update(0.5)
    assert shown(timed) == 0.5


def test_a_tally_needs_a_buffer():
    model = lmloom.build(holding(Counting))
    del model.output_site[0].seen
    model.output_site[0].seen = torch.zeros(())
    model(lmloom.Batch.from_ids(random_ids(2, 6)))
    with pytest.raises(lmloom.LmloomError, match="register_buffer"):
        model.after_update()


def lengths(matrix, dim=1):
    return matrix.norm(dim=dim).tolist()


def test_a_module_renormalises_its_own_matrix():
    install("unit-keys")
    up = train(using("unit-keys", train={"steps": 2})).encoder.layers[0].feed_forward.up
    assert lengths(up.weight) == pytest.approx([1] * 64)


class Decaying(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.gain.requires_grad_(False)

    def forward(self, x, layout):
        return self.gain * x + self.bias

    def after_update(self):
        self.gain.data *= 0.9


def test_a_frozen_weight_may_not_be_changed_and_a_frozen_module_is_not_called():
    with pytest.raises(lmloom.LmloomError, match=r"changed output_site\.0\.gain, which is frozen"):
        train(holding(Decaying))
    frozen = holding(lambda width: Decaying(width).requires_grad_(False), train={"steps": 2})
    assert train(frozen).output_site[0].gain.tolist() == [1] * 16


@attrs.frozen
class KeepsTheDouble(lmloom.get("optimizer", "sgd")):
    def kept_weights(self, optimizers):
        return {p: 2 * p.detach() for group in optimizers[0].param_groups for p in group["params"]}


@pytest.mark.parametrize("optimizer", ["sgd", KeepsTheDouble()])
def test_a_constraint_holds_for_every_matrix_that_is_kept(optimizer):
    install("sphere")
    model = train(using("sphere", optimizer=optimizer, train={"steps": 3, "eval_every": 3}))
    block = model.encoder.layers[1].feed_forward
    found = lengths(model.embedding.weight) + lengths(block.up.weight)
    found += lengths(block.down.weight, 0)
    assert found == pytest.approx([1] * len(found))


def test_a_constraint_is_counted_and_refuses_lora():
    install("sphere")
    plain, constrained = (lmloom.cost(spec)["modules"] for spec in (tiny(), using("sphere")))
    pairs = zip(plain, constrained, strict=True)
    assert [ours["name"] for ours, theirs in pairs if ours != theirs] == ["optimizer"]
    with pytest.raises(lmloom.SpecError, match="constrain LoRA's own weights"):
        lmloom.check(using("sphere", adapter=[{"type": "lora"}]))


@pytest.mark.slow
def test_lora_is_refused_on_a_layer_that_its_module_renormalises_and_taken_on_the_others():
    install("unit-keys")
    base = train(using("unit-keys"), "base").encoder.layers[0].feed_forward.up.weight
    with pytest.raises(lmloom.LmloomError, match="leave that layer out"):
        train(from_run("base", adapter=[{"type": "lora"}]))
    train(from_run("base", adapter=[{"type": "lora", "targets": ["down"]}]), "tuned")
    assert lmloom.load("tuned").encoder.layers[0].feed_forward.up.weight.equal(base)


@pytest.mark.parametrize(
    "member", [{"after_update": lambda self: None}, {"roles": {"a": "vector"}}]
)
def test_what_belongs_to_a_module_is_refused_on_a_part(member):
    part = attrs.frozen(type("Astray", (lmloom.get("objective", "mle"),), member))
    with pytest.raises(
        lmloom.SpecError, match=f"Astray.{next(iter(member))} belongs to the module"
    ):
        lmloom.check(tiny(objective=part()))
