"""Matrices held in fewer bits. The oracle is a float32 model whose weights were rounded by hand."""

import contextlib

import pytest
import torch

import lmloom
from support import ENCODERS, rounded, scrambled, slow_except, tiny, without_kernels

WIDE = {"encoder": {"type": "transformer", "width": 192, "layers": 1}}
MODELS = {
    "plain": {},
    "tied": {"model": {"tie": True, "embedding": {"type": "learned", "scaled": True}}},
    "n-grams": {"model": {"tie": True, "embedding": "n-gram"}},
    "lstm": {"encoder": ENCODERS["lstm"]},
}


def types_in(model):
    return {name: p.dtype for name, p in model.named_parameters() if p.dtype != torch.float32}


@pytest.fixture(params=[contextlib.nullcontext, without_kernels])
def any_kernels(request):
    with request.param():
        yield


@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", slow_except(MODELS, "tied", "lstm"))
def test_only_the_matrices_are_rounded(name, weights, any_kernels):
    (oracle := scrambled(tiny(**MODELS[name]))).save("run")
    model = lmloom.load("run", weights=weights)
    assert set(types_in(model).values()) == {getattr(torch, weights)}
    for key in types_in(model):
        oracle.get_parameter(key).data = rounded(oracle.get_parameter(key).data, weights)
    texts, options = ["the dog", "an owl hoots"], {"max_tokens": 12, "temperature": 0}
    torch.testing.assert_close(
        model.next_log_probs(texts), oracle.next_log_probs(texts), atol=1e-4, rtol=0
    )
    assert model.generate(texts, **options) == oracle.generate(texts, **options)
    assert model.summary["parameters"] == oracle.summary["parameters"]
    model.save("again")
    torch.testing.assert_close(lmloom.load("again").state_dict(), oracle.state_dict())


def test_int8_by_hand():
    model = lmloom.build(tiny())
    model.head.weight.data.zero_()[0, :3] = torch.tensor([2.54, -1.0, 0.011])
    model.save("run")
    narrow = lmloom.load("run", weights="int8")
    (held,) = (p for p in narrow.head.parameters() if p.dtype == torch.int8)
    assert held[:2, :3].tolist() == [[127, -50, 1], [0, 0, 0]]
    narrow.save("again")
    found = lmloom.load("again").head.weight[:2, :3]
    torch.testing.assert_close(found, torch.tensor([[2.54, -1.0, 0.02], [0, 0, 0]]))


def test_auto_narrows_only_what_keeps_every_value():
    model, mlp = scrambled(tiny(**WIDE)), "encoder.layers.0.feed_forward"
    exact = {f"{mlp}.up.weight": torch.bfloat16, f"{mlp}.down.weight": torch.float16}
    for name, dtype in (exact | {"head.weight": torch.bfloat16}).items():
        model.get_parameter(name).data = model.get_parameter(name).data.to(dtype).float()
    model.head.weight.data[-1, -1] = 1 + 2**-12
    model.save("run")
    assert not types_in(lmloom.load("run"))
    auto = lmloom.load("run", device="cpu", weights="auto")
    assert types_in(auto) == exact
    torch.testing.assert_close(
        auto.state_dict(), model.state_dict(), atol=0, rtol=0, check_dtype=False
    )
    assert auto.score("the dog").log_probs == pytest.approx(
        model.score("the dog").log_probs, abs=1e-4
    )
    with pytest.raises(lmloom.LmloomError, match='load it with weights="float32"'):
        lmloom.load("run", weights="int8").load_state_dict(model.state_dict())


def test_a_matrix_that_two_modules_share_stays_as_it_is(monkeypatch):
    model = scrambled(tiny())
    layer = model.encoder.layers[0].attention
    layer.key.weight = layer.query.weight
    monkeypatch.setattr("lmloom_huggingface.source.Hub.open", lambda *_: model)
    names = types_in(lmloom.load("hf:any", weights="int8"))
    assert "encoder.layers.0.attention.value.weight" in names
    assert "encoder.layers.0.attention.query.weight" not in names


def test_the_commands_take_it(cli, run):
    for command in (
        ["eval"],
        ["score", "the dog"],
        ["fill", "the [MASK]", "--candidates=dog,cat"],
        ["inspect", "gradients"],
    ):
        arguments = (
            [*command, "run"] if command[0] == "inspect" else [command[0], "run", *command[1:]]
        )
        exact, auto, narrow = (
            cli(*arguments, "--json", f"--weights={each}") for each in ("float32", "auto", "int8")
        )
        assert exact == auto != narrow
    assert "int8" in cli("generate", "run", "--weights=int4", status=2)
    with pytest.raises(lmloom.LmloomError, match='one of auto, float32, bfloat16, int8, not "fp8"'):
        lmloom.load("run", weights="fp8")
