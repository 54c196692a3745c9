"""Each standard part generates through replayed steps. The oracle is one pass over each text."""

import pytest
import torch

import lmloom
from lmloom_kernels.backends import LLVM
from support import counted_passes, scrambled, slow, tiny

pytestmark = pytest.mark.skipif(not LLVM().suits(torch.device("cpu")), reason="has no kernels here")

TOKENS = [*b"a dog barks at me"]
GROUPED = {"type": "moe", "experts": 8, "groups": 2, "gated": True, "activation": "silu"}
ENCODERS = {
    "moe": {"feed_forward": "moe"},
    "grouped moe": {"feed_forward": GROUPED | {"routing": "softmax", "shared_gate": True}},
    "gated-deltanet": {"attention": {"type": "gated-deltanet", "key_heads": 1}},
    "short-conv": {"attention": {"type": "short-conv", "bias": True}},
    "latent": {"attention": {"type": "latent", "query_rank": 6, "value_width": 5}},
    "ring": {"attention": {"window": 5}},
    "all": {
        "layers": 4,
        "attention": ["gated-deltanet", "short-conv", "latent", {"window": 5, "gate": True}],
        "feed_forward": {"type": "moe", "experts": 4},
    },
}
ALONE = [name for name in ENCODERS if name != "all"]


def assert_replayed_rightly(model, oracle, prompts, monkeypatch):
    passes = counted_passes(monkeypatch)
    for _ in range(2):  # The first round takes the proofs.
        passes.clear()
        frontier, found = lmloom.Frontier(model, [[*p.encode()] for p in prompts], 30, rows=9), []
        for token in TOKENS:
            found.append(frontier.log_probs())
            frontier.advance(frontier.extend(range(len(prompts)), [token] * len(prompts)))
    lengths = [len(prompt) + 1 for prompt in prompts]
    assert passes[:-2] in ([(1, length) for length in lengths], [(1, sum(lengths))])  # or packed
    assert passes[-2:] == [(len(prompts), 1)] * 2
    for own, prompt in zip(torch.stack(found, 1), prompts, strict=True):
        ids = torch.tensor([[model.tokenizer.bos, *prompt.encode(), *TOKENS[:-1]]])
        with torch.no_grad():
            wanted = oracle.log_probs(oracle.advance(ids)[0][0, -len(TOKENS) :])
        torch.testing.assert_close(own, wanted, atol=3e-4, rtol=0)


def built(name, **tables):
    return scrambled(tiny(encoder=ENCODERS[name], model={"context": 64}, **tables))


@pytest.mark.parametrize("name", [*map(slow, ALONE), "all"])
def test_one_prompt_and_uneven_ones_are_replayed(name, monkeypatch):
    model = built(name)
    for prompts in (["the"], ["b", "the", "an owl hoots"]):
        assert_replayed_rightly(model, model, prompts, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [[], [{"type": "lora"}]], ids=["plain", "lora"])
@pytest.mark.parametrize("weights", ["float32", "auto", "bfloat16", "int8"])
def test_so_they_are_in_each_kind_of_weights_and_with_lora(weights, adapter, monkeypatch):
    built("all", adapter=adapter).save("run")
    model = lmloom.load("run", weights=weights)
    model.save("rounded")
    monkeypatch.setattr("lmloom_kernels.graph._dispatched", None)  # No expert runs in Python.
    for prompts in (["the"], ["b", "the", "an owl hoots"]):
        assert_replayed_rightly(model, lmloom.load("rounded"), prompts, monkeypatch)
    held = {name: weight.dtype for name, weight in model.named_parameters() if weight.ndim == 2}
    wide = {
        name.split(".")[-2] for name in held if held[name] == torch.float32 and "lora" not in name
    }
    assert wide == {"router"} or weights in ("float32", "auto")
