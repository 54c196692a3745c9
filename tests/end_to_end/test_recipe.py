"""benchmarks/recipe: its candidates resolve, and its own parts follow their formulas."""

import functools
import itertools
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lmloom
from lmloom_transformer import Heads
from support import slow_except, tiny, train

RECIPE = Path(__file__).parents[2] / "benchmarks/recipe"
SCRIPT = runpy.run_path(str(RECIPE / "run.py"))
VARIANTS = SCRIPT["variants"]()
TEXT = " ".join(map("".join, itertools.product("abcdefghijklmn", repeat=4)))
BASELINE = SCRIPT["baseline"]({"train": {"text": TEXT}})
BLUEPRINT = lmloom.Blueprint(width=8, context=16, vocab_size=5)


@pytest.fixture(autouse=True)
def _parts_of_the_recipe(_own_folder, monkeypatch):
    monkeypatch.setenv("LMLOOM_REGISTRY", str(RECIPE / "registry.toml"))
    monkeypatch.syspath_prepend(RECIPE.parents[1] / "examples/ideas/src")
    torch.manual_seed(0)


# The candidates and the plan


@functools.cache
def control():
    return resolved()


def resolved(*variants):
    overrides = {"train.budget": "3e10 FLOPs", "train.plan_for": "trial", "train.steps": 1}
    return lmloom.check(BASELINE, overrides=overrides, variant=variants)["spec"]


@pytest.mark.parametrize("name", slow_except(VARIANTS, "smear"))
def test_a_candidate_resolves_and_keeps_the_planned_table(name):
    spec = resolved(VARIANTS[name])
    assert spec != control() or name == "one-layer"  # A run of this size has one already.
    table, plain = spec["model"]["embedding"], control()["model"]["embedding"]
    changed = {key for key in plain if table[key] != plain[key]} - {"type"}
    assert not changed or name.startswith(("table-", "copy-", "no-copying"))


def test_options_of_one_part_add_up_over_several_candidates():
    names = "copy-near", "table-adagrad", "table-signs", "normuon", "cautious-decay"
    spec = resolved(*(VARIANTS[name] for name in names))
    table, optimizer = spec["model"]["embedding"], spec["optimizer"]
    assert (table["reach"], table["signs"], table["order"]) == (2048, True, 3)
    assert table["optimizer"]["type"] == "row-adagrad"
    assert (optimizer["by_neuron"], optimizer["cautious_decay"]) == (True, 0.2)
    assert (optimizer["lr"], optimizer["embedding_scale"]) == (0.02, 2.0)


def planned(preset, flops, for_trial=False, **options):
    corpus = lmloom.Statistics(bytes=10**8, characters=10**8, documents=50)
    budget = lmloom.Budget(flops=flops, for_trial=for_trial)
    return lmloom.get("preset", preset)(**options).plan(corpus, {"data": {}}, budget)


@pytest.mark.parametrize("flops", [1e11, 1e12, 3e13])
def test_a_trial_of_the_scaled_plan_has_what_a_user_gets(flops):
    assert planned("scaled-plan", flops, for_trial=True) == planned("default", flops)


def test_the_factors_change_the_planned_sizes():
    plain = planned("default", 4e12)
    options = {"batch": 2, "context": 8, "vocabulary": 0.5, "table": 4}
    plan = planned("scaled-plan", 4e12, bfloat16=True, width=1.33, more_layers=1, **options)
    assert plan["train"]["batch_size"] * 4 == plain["train"]["batch_size"]
    assert plan["model"]["context"] == 512
    assert (plan["encoder"]["width"], plan["encoder"]["layers"]) == (128, 3)
    assert (plan["tokenizer"]["vocab_size"], plan["model"]["embedding"]["rows"]) == (1024, 2**20)
    assert plan["train"]["precision"] == "bfloat16"


# The embedding


def windows(rows, look_back):
    return F.pad(torch.tensor(rows), (look_back, 0)).unfold(1, look_back + 1, 1)


def embedding(name="lookups", **options):
    module = lmloom.get("embedding", name)(**{"order": 3, "rows": 101, **options}).build(BLUEPRINT)
    torch.manual_seed(1)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def test_lookups_with_no_option_are_the_standard_table():
    ids = windows([[1, 2, 3, 4, 2, 2]], 2)
    assert_close(embedding()(ids), embedding("n-gram")(ids))


def test_a_skipping_pair_ignores_the_token_between():
    ids = torch.tensor([[[1, 2, 4], [1, 3, 4], [0, 3, 4]]])
    first, same, other = (embedding(order=2, skips=1)(ids) - embedding(order=2)(ids))[0]
    assert_close(first, same)
    assert not torch.allclose(first, other)


def test_signs_tell_apart_two_pairs_in_one_row():
    module, ids = embedding(order=2, rows=1, signs=True), torch.tensor([[[1, 4], [2, 4]]])
    found = (module(ids) - module.weight[4])[0]
    assert_close(found.abs(), module.ngrams.weight.abs().expand(2, -1))
    assert not torch.allclose(*found)


def test_each_hash_reads_a_piece_from_another_row():
    module = embedding(order=2, hashes=4)
    pieces = (module(torch.tensor([[[1, 4]]])) - module.weight[4]).view(4, 1, 2)
    gaps, rows = (pieces - module.ngrams.weight).norm(dim=-1).min(1)
    assert gaps.max() < 1e-5
    assert len(rows.unique()) == 4


def test_the_smear_adds_a_share_of_the_previous_token():
    module, ids = embedding(smear=True), torch.tensor([[[1, 2, 3]]])
    with_share, share = module(ids), module.smear.detach().clone()
    nn.init.zeros_(module.smear)
    assert_close((with_share - module(ids))[0, 0], share * module.weight[2])


# The other parts of the model


def test_value_embeddings_start_by_adding_the_whole_row():
    heads = Heads(count=2, kv_count=2, width=4, direction="causal")
    module = lmloom.get("attention_mod", "value-embeddings")().build(BLUEPRINT, heads)
    v, layout = torch.randn(1, 2, 2, 4), lmloom.Layout(ids=torch.tensor([[3, 1]]))
    *_, mixed = module.qkv_mod(v, v, v, torch.randn(1, 2, 8), layout)
    assert_close((mixed - v).view(2, 8), module.table.weight[[3, 1]])


def test_the_gated_shortcut_adds_the_inputs_by_the_normalised_stream():
    encoder = lmloom.get("encoder", "transformer")(width=2, heads=1)
    module = lmloom.get("residual", "gated-shortcut")().build(BLUEPRINT, encoder)
    x, layout = torch.tensor([3.0, 1.0]), lmloom.Layout()
    assert module(x, [torch.square], layout).tolist() == [9, 1]
    nn.init.eye_(module.gate.weight)
    assert_close(module(x, [torch.square], layout), torch.tensor([9.0 + 3, 1 - 1]))


def test_the_soft_cap_bounds_the_log_odds():
    log_probs = lmloom.get("projection", "soft-cap")(cap=2).log_probs(torch.tensor([99.0, -99, 0]))
    assert_close(log_probs, torch.tensor([2.0, -2, 0]).log_softmax(0))


def test_the_batch_grows_in_stages():
    loader = lmloom.get("loader", "growing-batch")()
    assert [loader.shape(done, 36, 64)[0] for done in (0, 0.3, 0.4, 0.7, 1)] == [12, 12, 24, 36, 36]


def test_a_sample_of_all_symbols_trains_as_the_whole_softmax_does():
    def loss(objective):
        return train(tiny(objective=objective, optimizer="sgd")).summary["validation"]["loss"]

    whole = loss("mle")
    assert loss({"type": "sampled-softmax", "share": 1.0}) == pytest.approx(whole, abs=1e-5)
    assert loss({"type": "sampled-softmax", "share": 0.1}) != pytest.approx(whole, abs=1e-5)


def test_each_symbol_counts_once_on_average_in_a_sampled_sum():
    objective, total = lmloom.get("objective", "sampled-softmax")(share=0.5), torch.zeros(8)
    for step in range(2000):
        symbols, log_weights = objective.draw(torch.arange(8.0), step / 2000)
        total[symbols] += log_weights.exp() / 2000
    assert_close(total, torch.ones(8), atol=0.1, rtol=0)
    assert_close(total[-2:], torch.ones(2), atol=1e-3, rtol=0)


# The optimizers


def descend(name, start, gradients, role="hidden", factor=1, **options):
    """The weight after a step for each of the gradients, at a schedule's `factor`."""
    weight = nn.Parameter(start.clone())
    built = lmloom.get("optimizer", name)(**options).build([lmloom.Weight("w", weight, role)])
    optimizers = built if isinstance(built, list) else [built]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] *= factor
    for gradient in gradients:
        weight.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("form", [torch.clone, lambda gradient: gradient.to_sparse(1)])
def test_row_adagrad_takes_the_steps_worked_by_hand(form):
    # In units of the median the rows get 1, 7 and 1/2, and then the first alone gets -1.
    gradients = [form(torch.tensor(g)[:, None]) for g in ([2.0, 14, 1, 0], [-5.0, 0, 0, 0])]
    options = {"lr": 2.0, "prior": 1.0, "follow": 0.5, "factor": 0.25}
    weight = descend("row-adagrad", torch.zeros(4, 1), gradients, **options)
    assert_close(-weight[:, 0], torch.tensor([2**-0.5 - 3**-0.5, 7 / 50**0.5, 0.5 / 1.25**0.5, 0]))


@pytest.mark.parametrize("role", ["hidden", "output", "embedding"])
@pytest.mark.parametrize("shape", [(4, 12), (12, 4), (5, 5)])
def test_muon_with_no_variant_is_the_standard_one(shape, role):
    start, gradients = torch.randn(shape), torch.randn(3, *shape)
    names = "muon-variants", "muon"
    assert_close(*(descend(name, start, gradients, role, weight_decay=0.1) for name in names))


def muon(start, gradients, role="hidden", **options):
    return descend("muon-variants", start, gradients, role, lr=1.0, **options)


def test_polar_express_brings_even_small_singular_values_near_one():
    gradient = F.pad(torch.tensor([1, 0.1, 0.01, 0.002]).diag(), (0, 8))
    values = -muon(torch.zeros(4, 12), [gradient], polar_express=True).diagonal()
    assert_close(values, torch.ones(4), atol=0.16, rtol=0)


def test_normuon_evens_out_the_rows_and_keeps_the_size():
    start, gradients = torch.zeros(12, 4), torch.randn(1, 12, 4)
    plain, even = muon(start, gradients), muon(start, gradients, by_neuron=True)
    assert_close(even, F.normalize(plain) * plain.norm() / 12**0.5)


def test_cautious_decay_spares_the_entries_that_the_update_makes_larger():
    start, gradients = torch.tensor([[2.0, -2.0]]), torch.ones(1, 1, 2)
    decay = muon(start, gradients, cautious_decay=0.25) - muon(start, gradients)
    assert_close(decay, torch.tensor([[-0.5, 0.0]]))


def test_the_momentum_rises_to_its_own_value():
    # With 0.9 and then 0.95, the velocity is (0.1, 0) and then (0.095, 0.05).
    gradients, options = torch.eye(2)[:, None], {"momentum": 0.95, "momentum_warmup": 2}
    before, after = (muon(torch.zeros(1, 2), gradients[:n], **options) for n in (1, 2))
    step = (before - after)[0]
    assert step[0] / step[1] == pytest.approx(0.95 * 0.095 / (0.05 + 0.95 * 0.05), rel=1e-4)


def test_muon_can_take_the_output_matrix():
    start, gradients = torch.zeros(12, 4), torch.randn(2, 12, 4)
    assert_close(muon(start, gradients, "output", output_lr=0.5), muon(start, gradients) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("plugin", sorted({p.stem for p in RECIPE.glob("*.py")} - {"run"}))
def test_the_parts_keep_their_laws(plugin):
    lmloom.testing.check_laws(plugin.replace("_", "-"))
