"""`train.parallel = "fsdp"` against the same runs in one process."""

import json
from pathlib import Path

import pytest
import tomli_w
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmloom
from lmloom_parallel.separable import InShards, NeedsWholeWeights, own_rows, separable_layers
from support import ENCODERS, SGD, assert_same_checkpoints, sentences, tiny, train
from team import EXACT, NOISY, PPO, STOP, assert_alike, run_together, torchrun, write_inputs

MUON = tiny(
    optimizer={"type": "muon", "lr": 0.01},
    encoder={"feed_forward": {"type": "gain"}},
    model={"embedding": {"type": "n-gram"}},
)
CASES = EXACT | {
    "muon": MUON,
    "adamw": tiny(optimizer={"type": "adamw"}, encoder={"type": "borrower"}),
    "scattered": tiny(**SGD, model={"init": "orthogonal", "tie": True}, train={"keep": 1}),
    "recomputed": tiny(**SGD, train={"recompute": True}, callback=[{"type": "look"}]),
    "budget": tiny(**SGD) | {"train": {"budget": "400 tokens", "batch_size": 4, "device": "cpu"}},
}


def sharded(spec):
    return spec | {"train": spec["train"] | {"parallel": "fsdp"}}


def run_sharded(jobs, processes):
    """One launch serves every case, as starting the processes is most of the cost."""
    run_together([[name, sharded(spec), resume] for name, spec, resume in jobs], processes)


def assert_all_returned(name, expected, processes):
    total = sum(p.sum().item() for p in expected.parameters())
    for rank in range(processes):
        assert json.loads(Path(f"{name}.{rank}").read_text()) == pytest.approx(total, abs=2e-3)


@pytest.mark.slow
def test_shards_give_the_model_of_one_process_and_resume_on_another_number():
    write_inputs()
    with pytest.raises(lmloom.Interrupted):
        train(sharded(MUON) | STOP, "one-then-two")
    jobs = [["one-then-two", MUON, True], ["two-then-one", MUON | STOP, False]]
    run_sharded([*jobs, ["uneven", CASES["uneven"], False]], 2)
    train(MUON, "two-then-one", resume=True)
    assert_alike("one-then-two", expected := train(MUON))
    assert_alike("two-then-one", expected)
    assert_all_returned("one-then-two", expected, 2)
    assert_alike("uneven", train(CASES["uneven"]))


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 3])
def test_any_kind_of_run_may_be_sharded(processes):
    from hub import save_random

    write_inputs()
    save_random("llama")
    from_hub = {key: tiny(**SGD)[key] for key in ("data", "optimizer", "regularizer", "train")}
    pretrained = from_hub | {"model": {"from": "hf:hub"}}
    cases = CASES | {"pretrained": pretrained, "lora": pretrained | {"adapter": [{"type": "lora"}]}}
    mixed = tiny(**SGD, train={"precision": "bfloat16"})
    jobs = [
        *([name, spec, False] for name, spec in cases.items()),
        [None, MUON, False],
        ["mixed", mixed, False],
        ["ppo", PPO, False],
        ["unbroken", NOISY, False],
        ["broken", NOISY | STOP, False],
        ["broken", NOISY, True],
    ]
    run_sharded(jobs, processes)
    for name, spec in cases.items():
        assert_alike(name, expected := train(spec))
        assert_all_returned(name, expected, processes)
    assert_all_returned(None, train(MUON), processes)
    assert_same_checkpoints("unbroken", "broken")
    loss = lmloom.load("mixed").summary["validation"]["loss"]
    assert loss == pytest.approx(train(mixed).summary["validation"]["loss"], abs=2e-3)
    assert lmloom.read_run("ppo")["finished"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"callback": [{"type": "look", "at_weights": True}]}, "it has only a shard"),
        ({"encoder": {"type": "borrower", "skips": True}}, "has to train the same layers"),
    ],
)
def test_what_shards_do_not_allow_is_an_error_and_no_deadlock(tables, message):
    write_inputs()
    spec = tiny(data={"train": "input.txt"}, **tables)
    Path("model.toml").write_text(tomli_w.dumps(sharded(spec)))
    launched = torchrun("-m", "lmloom", "train", "model.toml", "--out=run")
    assert message in launched.communicate(timeout=120)[1]


def test_a_run_is_the_same_experiment_sharded_or_not():
    spec = tiny(sentences(50))
    assert lmloom.check(sharded(spec))["experiment"] == lmloom.check(spec)["experiment"]


@pytest.mark.parametrize("encoder", ["transformer", "learned", "gru"])
def test_rows_made_in_shards_are_those_of_the_whole(encoder):
    spec = tiny(encoder=ENCODERS[encoder], model={"init": "xavier", "embedding": "n-gram"})
    expected = lmloom.build(spec).state_dict()
    for rank in range(3):
        with InShards(lmloom.World(rank, 3)) as mode:
            model = lmloom.build(spec)
        assert mode.partial
        for name, tensor in model.state_dict().items():
            rows = own_rows(len(tensor), rank, 3)
            assert torch.equal(tensor[rows], expected[name][rows])


def test_a_part_that_reads_its_new_weights_is_noticed():
    weight = torch.nn.Parameter(torch.empty(4, 4))
    with torch.no_grad(), InShards(lmloom.World(0, 2)):
        weight.normal_()
        with pytest.raises(NeedsWholeWeights):
            weight.norm()


def test_a_layer_is_sharded_apart_only_if_nothing_else_reads_it():
    write_inputs()
    assert separable_layers(lmloom.build(tiny())) == [0, 1]
    assert separable_layers(lmloom.build(CASES["adamw"])) == [1]


@given(st.integers(0, 40), st.integers(1, 9))
def test_the_rows_are_shared_out_as_torch_does(rows, size):
    chunks = [chunk.tolist() for chunk in torch.arange(rows).chunk(size)]
    ours = [[*range(rows)][own_rows(rows, rank, size)] for rank in range(size)]
    assert ours == chunks + [[]] * (size - len(chunks))
