"""The FLOPs of whole runs, and `inspect cost`."""

import random
import shutil
from pathlib import Path

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hub
import lmloom
import lmloom_analysis
from support import (
    COMPILES,
    DROPOUT,
    ENCODERS,
    LINES,
    MASKED,
    SGD,
    assert_same_weights,
    interrupt,
    sentences,
    slow,
    slow_except,
    tiny,
    train,
)


@attrs.frozen
class Block(lmloom.Part):
    """A feed-forward that computes `function(module, x)`, where the module has a `linear` map."""

    kind = "feed_forward"

    function: object

    def build(self, blueprint):
        return Counting(self.function, blueprint.width)


class Counting(nn.Module):
    def __init__(self, function, width):
        super().__init__()
        self.function, self.linear, self.calls = function, nn.Linear(width, width, False), 0

    def forward(self, x, layout):
        self.calls += torch.is_grad_enabled()
        return self.function(self, x)


def with_block(function, steps=6, **tables):
    encoder = ENCODERS["transformer"] | {"layers": 1, "feed_forward": Block(function)}
    spec = tiny(sentences(2000), encoder=encoder, **SGD | tables)
    return spec | {"train": spec["train"] | {"steps": steps}}


def on_budget(spec, budget):
    return spec | {"train": {"batch_size": 4, "device": "cpu", "budget": budget}}


def rows(cost):
    return {row["name"]: row for row in cost["modules"]}


def test_each_module_costs_what_is_worked_out_by_hand():
    """Each weight costs 6, and a pair that attention sees 3 times 4 for each feature, and 6."""
    width, heads, context, vocabulary = 16, 2, 16, 257
    spec = tiny(encoder=ENCODERS["learned"] | {"heads": heads}, **SGD)
    cost = lmloom.cost(spec)
    found = {name: row["flops_per_token"] for name, row in rows(cost).items()}
    assert found["encoder.layers.0.feed_forward.up"] == 6 * 3 * width**2
    assert found["encoder.layers.0.attention.output"] == 6 * width**2
    pairs = heads * (context + 1) / 2
    assert found["encoder.layers.0.attention.dot_product"] == 3 * pairs * (4 * width / heads + 6)
    assert found["head"] == pytest.approx((6 * width + 16) * vocabulary, rel=0.01)
    assert found["optimizer"] < 12 * cost["parameters"] / (4 * context)

    summary = train(spec).summary
    assert cost["flops_per_token"] == pytest.approx(summary["flops"] / summary["tokens"], rel=2e-3)
    assert cost["parameters"] == summary["parameters"]


def test_muon_costs_its_products():
    """Four steps of three products. A wide matrix is in the first and the last product alone, and
    its steps are joined by two more for each Gram matrix and one for each factor."""
    width, encoder = 128, {"type": "transformer", "width": 128, "layers": 1}
    square = 4 * 3 * 2 * width**3
    wide = 2 * 2 * 3 * width**3 + (4 + 3 * 2 + 3) * 2 * width**3
    found = rows(lmloom.cost(tiny(encoder=encoder, optimizer="muon")))["optimizer"]
    assert found["flops_per_token"] * 4 * 16 == pytest.approx(4 * square + 2 * wide, rel=0.02)


def test_leaving_the_fused_kernel_earns_no_discount_and_recomputing_costs_nothing():
    def cost(mods=(), **options):
        encoder = {"type": "transformer", "width": 64, "layers": 1, "attention": {"mods": mods}}
        options = {"batch_size": 1, "steps": 1, **options}
        return train(tiny(encoder=encoder, model={"context": 256}, train=options)).summary["flops"]

    plain = cost()
    assert cost(recompute=True) == pytest.approx(plain, rel=1e-3)
    for mod in ("softcap", "sinks"):
        assert plain < cost([mod]) < 1.03 * plain
        assert cost([mod], recompute=True) == pytest.approx(cost([mod]), rel=1e-3)


def test_a_sparse_table_costs_what_it_does_in_a_run():
    spec = tiny(model={"embedding": {"type": "n-gram"}}, optimizer="muon")
    summary = train(spec).summary
    per_token = summary["flops"] / summary["tokens"]
    assert lmloom.cost(spec)["flops_per_token"] == pytest.approx(per_token, rel=0.02)


def _twenty_times(module, x):
    for _ in range(20):
        x = module.linear(x)
    return x


def _from_step(first):
    return lambda m, x: _twenty_times(m, x) if m.calls >= first else m.linear(x)


def _widening(module, x):
    """Autograd's graph is the same at every step."""
    return module.linear(x[:, :, None].expand(-1, -1, 1 + module.calls // 4, -1)).mean(2)


@attrs.frozen
class Periodic(lmloom.Optimizer):
    lr: float = 0.01

    def build(self, weights):
        return [Preconditioning([weight.parameter for weight in weights], self.lr)]


class Preconditioning(torch.optim.SGD):
    def step(self):
        super().step()
        state = self.state[self.param_groups[0]["params"][0]]
        state["steps"] = state.get("steps", 0) + 1
        if state["steps"] % 10 == 0:
            state["bases"] = [torch.linalg.eigh(torch.eye(128)).eigenvectors]


@attrs.frozen
class Growing(lmloom.Loader):
    """Its batch grows over the first hundred steps."""

    def build(self, dataset, rows, steps, seed):
        return lambda step: dataset.windows(torch.arange(1 + min(step, 100) // 10).numpy(), step)


UNEVEN = {
    "from step 3": with_block(_from_step(3), 40),
    "from step 70": with_block(_from_step(70), 120),
    "at random": with_block(lambda m, x: _twenty_times(m, x) if torch.rand(()) < 0.2 else x, 120),
    "widening": with_block(_widening, 120),
    "periodic optimizer": with_block(lambda m, x: x, 120, optimizer=Periodic()),
    "growing batch": with_block(lambda m, x: x, 120, loader=Growing()),
    "lines": with_block(lambda m, x: x, 120, data=LINES),
    "masked": tiny(**MASKED, train={"steps": 120}),
}


@pytest.mark.parametrize(
    "name",
    slow_except(UNEVEN, "from step 3"),
)
def test_a_run_whose_steps_differ_costs_what_counting_every_step_gives(name):
    sampled = train(UNEVEN[name])
    every = train(UNEVEN[name], overrides={"train.count_every_step": True})
    assert sampled.summary["flops"] == pytest.approx(every.summary["flops"], rel=0.005)
    assert_same_weights(sampled, every)


@attrs.frozen
class Thinned(lmloom.get("objective", "mle")):
    """It scores a random share of each batch."""

    def prepare(self, model, batch, progress):
        chosen = torch.rand(batch.ids.shape) < 0.2 + 0.7 * torch.rand(())
        yield attrs.evolve(batch, scored=chosen & batch.scored_mask)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 5))])
@pytest.mark.parametrize("tables", [MASKED, {"objective": Thinned()}], ids=["masked", "thinned"])
def test_a_step_is_priced_by_the_tokens_that_its_objective_has_scored(tables, seed):
    spec = tiny(**tables, train={"steps": 30}, seed=seed)
    every = train(spec, overrides={"train.count_every_step": True})
    assert train(spec).summary["flops"] == pytest.approx(every.summary["flops"], rel=1e-6)


def of_uneven_lengths(kind, seed):
    """Texts of 5 to 120 letters, and a model in which attention is most of the work."""
    draw = random.Random(seed).random
    texts = [f"{n:04}" + "a" * (1 + int(115 * draw() ** 3)) for n in range(3000)]
    data = {"type": "text", "train": {"text": "\n".join(texts)}, **LINES}
    if "labelled" in kind:
        rows = [{"text": text, "label": "ab"[len(text) % 2]} for text in texts]
        data = {"type": "table", "train": rows}
    data |= {"pack": "packed" in kind} | ({"stream": True} if "stream" in kind else {})
    encoder = {"type": "transformer", "width": 16, "layers": 1, "heads": 2}
    spec = {"data": data, "encoder": encoder, "model": {"context": 128}}
    return spec | {"tokenizer": "byte", "seed": seed}


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
@pytest.mark.parametrize(
    "kind", slow_except(["packed", "packed stream", "labelled", "packed labelled"], "packed")
)
def test_texts_of_uneven_lengths_keep_to_a_budget_and_are_priced_as_they_are_read(kind, seed):
    spec = on_budget(of_uneven_lengths(kind, seed), "1.5e9 FLOPs")
    counted = train(spec, overrides={"train.count_every_step": True}).summary["flops"]
    assert counted == pytest.approx(1.5e9, rel=0.02)
    assert train(spec).summary["flops"] == pytest.approx(counted, rel=0.005)


def every_tenth_step(module, x):
    """It shows neither in autograd's graph nor in any state."""
    if module.training and module.calls % 10 == 0:
        torch.ones(256, 256) @ torch.ones(256, 256)
    return module.linear(x)


def test_work_that_nothing_foretells_is_found_in_a_run_long_enough(monkeypatch):
    plain = train(with_block(lambda module, x: module.linear(x), 30)).summary["flops"]
    spec, expected = with_block(every_tenth_step, 30), plain + 3 * 2 * 256**3
    assert train(spec, overrides={"train.count_every_step": True}).summary["flops"] == expected
    monkeypatch.setattr("lmloom_flops.meter._affordable_gap", lambda *_: 2.5)
    assert train(spec).summary["flops"] == expected


@attrs.frozen
class HeadStart(lmloom.get("objective", "mle")):
    def set_up(self, model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(lmloom.Batch.from_ids(torch.tensor([[1, 2, 3]]))).mean.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_training_before_the_first_step_is_refused():
    with pytest.raises(lmloom.LmloomError, match=r"HeadStart\.set_up trains the model"):
        lmloom.check(tiny(objective=HeadStart()))


def test_few_steps_are_counted_while_they_cost_alike():
    counted = []

    def note(module, x):
        counted.append(torch.utils._python_dispatch.is_in_torch_dispatch_mode())
        return x

    train(with_block(note, 200, regularizer=DROPOUT))
    assert 2 <= sum(counted) <= 5


def test_a_resumed_run_has_the_count_of_an_unbroken_one():
    spec = tiny(**MASKED, train={"steps": 30})
    interrupt(spec, "run", at=13)
    assert train(spec, "run", resume=True).summary["flops"] == train(spec).summary["flops"]


@pytest.mark.parametrize("name", [slow("from step 3"), "growing batch"])
def test_a_budget_is_kept_when_steps_differ(name):
    model = train(on_budget(UNEVEN[name], "3e8 FLOPs"))
    assert model.summary["flops"] == pytest.approx(3e8, rel=0.02)


def test_a_rehearsal_leaves_no_trace_in_a_module():
    model = train(on_budget(with_block(_from_step(3)), "3e7 FLOPs"))
    assert model.encoder.layers[0].feed_forward.calls == model.summary["steps"]


def _outside(module, x):
    return module.linear(x) + torch.from_numpy(x.detach().numpy().cumsum(-1))


def _declared(module, x):
    with lmloom.declared_flops(x.numel()):
        sums = torch.from_numpy(x.detach().numpy().cumsum(-1))
    return module.linear(x) + sums


def test_whatever_needs_the_count_stops_at_work_that_has_none():
    spec = with_block(_outside)
    assert train(spec).summary["flops"] is None
    assert lmloom.check(on_budget(spec, "640 tokens"))["plan"]["steps"] == 10
    assert lmloom.check(on_budget(spec, "1s"))["plan"]["flops"] is None
    for asking in (lambda: lmloom.cost(spec), lambda: train(on_budget(spec, "1e9 FLOPs"))):
        with pytest.raises(lmloom.LmloomError, match=r"`numpy` at test_meter\.py:\d+.*declared_fl"):
            asking()


def test_a_declaration_is_shown_for_what_it_is():
    assert lmloom.cost(with_block(_declared))["declared_flops_per_token"] == 16
    plan = lmloom.check(on_budget(with_block(_declared), "640 tokens"))["plan"]
    assert plan["declared_flops"] == pytest.approx(16 * 640)


@attrs.frozen
class Histograms(lmloom.Callback):
    def on_gradients(self, progress):
        progress.model.embedding.weight.grad.to_dense().square().numpy()


def test_what_callbacks_do_is_not_counted():
    assert train(tiny(callback=[Histograms()])).summary["flops"] == train(tiny()).summary["flops"]


def test_weights_that_only_training_uses_are_apart():
    def auxiliary(module, x):
        if module.training:
            lmloom.report("auxiliary", F.mse_loss(module.linear(x), x), weight=0.1)
        return x

    cost = lmloom.cost(with_block(auxiliary))
    row = rows(cost)["encoder.layers.0.feed_forward.linear"]
    assert (row["parameters"], row["training_parameters"]) == (0, 256)
    assert cost["training_parameters"] == 256


@pytest.mark.parametrize(
    ("tables", "floats"),
    [
        ({}, 2 * 2 * 12 * 16 + 2),  # layers, keys and values, tokens, width; and a position
        ({"encoder": ENCODERS["transformer"] | {"attention": {"kv_heads": 1}}}, 2 * 2 * 12 * 8 + 2),
        ({"encoder": ENCODERS["lstm"]}, 2 * 2 * 16),
        (MASKED, None),
    ],
)
def test_the_cache_is_what_one_row_holds(tables, floats):
    assert lmloom.cost(tiny(**tables), context=12)["cache_bytes"] == (floats and 4 * floats)


def test_the_command_takes_a_spec_or_a_run_with_or_without_its_data(cli):
    (of_spec,) = cli("inspect", "cost", "model.toml", "--json")
    cli("train", "model.toml", "--out", "run")
    assert cli("inspect", "cost", "run", "--json") == [of_spec]
    Path("input.txt").unlink()
    (alone,) = cli("inspect", "cost", "run", "--json")
    assert alone["flops_per_token"] == pytest.approx(of_spec["flops_per_token"], rel=0.01)
    printed = cli("inspect", "cost", "run")
    assert "encoder.layers.*.feed_forward.up" in printed
    assert f"{alone['flops_per_token']:,.0f}  100.0%" in printed
    assert "from 1 to 32,768" in cli("inspect", "cost", "run", "--context", 10**9, status=2)
    assert "missing.toml" in cli("inspect", "cost", "missing.toml", status=2)


def test_a_context_that_the_model_cannot_read_is_refused():
    with pytest.raises(lmloom.LmloomError, match="cannot read 17 tokens"):
        lmloom.cost(tiny(encoder=ENCODERS["learned"]), context=17)


def test_a_model_from_a_source_has_a_cost_without_any_data():
    theirs = hub.save_random("llama")
    config, cost = theirs.config, lmloom.cost("hf:hub", context=8)
    assert cost["parameters"] == theirs.num_parameters()
    keys_and_values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    assert cost["cache_bytes"] == 4 * 8 * keys_and_values + 8


def test_flops_of_the_older_count_are_never_compared_with_the_newer(repository):
    old = shutil.copytree(repository / "tests/releases/corpora-0.2/base", "old")
    stored = lmloom.read_run(old)["history"][-1]["flops"]
    lmloom.load(old).save("saved")
    assert lmloom.load("saved").summary["flops_version"] == 1
    assert lmloom_analysis.compare(old)["arms"][0]["flops"] == stored
    new = train(tiny(), "new").summary["flops"]
    both = lmloom_analysis.compare([old, "new"])
    assert {arm["folder"]: arm["flops"] for arm in both["arms"]} == {"old": None, "new": new}
    assert any("counted otherwise" in note for note in both["notes"])


def _flex(module, x):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def biased(score, b, h, q, k):
        return score + slopes[h] * (q - k)

    q, slopes, time = x[:, None], module.linear.weight[0].clone(), x.shape[1]
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, time, time, x.device)
    return flex_attention(q, q, q, biased, mask)[:, 0]


def _unfused(module, x):
    places = torch.arange(x.shape[1], device=x.device)
    scores = x @ x.mT / 4 + module.linear.weight[0, 0] * (places[:, None] - places)
    return scores.masked_fill(places[:, None] < places, -torch.inf).softmax(-1) @ x


@pytest.mark.gpu
@COMPILES
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_trains_and_is_counted():
    options = {"device": "cuda", "precision": "float32"}
    flex, plain = (train(with_block(each, 3, train=options)) for each in (_flex, _unfused))
    assert flex.summary["flops"] == pytest.approx(plain.summary["flops"], rel=0.01)
    torch.testing.assert_close(flex.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)
