"""`train.recompute`, and `train.compile` with right, wrong and broken backends."""

import functools
import shutil
import warnings

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import lmloom
from blocks import IDIOMS, at_the_start, balancing_by_parameter, encoder_with, outcome
from support import (
    COMPILES,
    DROPOUT,
    SGD,
    assert_same_checkpoints,
    assert_same_weights,
    interrupt,
    random_ids,
    slow,
    tiny,
    train,
)

pytestmark = COMPILES


@pytest.fixture
def use(monkeypatch):
    torch.compiler.reset()
    real = torch.compile
    yield lambda backend: monkeypatch.setattr(
        "torch.compile", functools.partial(real, backend=backend)
    )
    torch.compiler.reset()


def spec_with(idiom, **options):
    return tiny(encoder=encoder_with(idiom), **SGD, train={"steps": 4} | options)


def as_it_is(graph, inputs):
    return graph.forward


def cosine_for_sine(graph, inputs):
    for node in graph.graph.nodes:
        node.target = "cos" if node.target == "sin" else node.target
    graph.recompile()
    return graph.forward


def without_tanhs_gradient(graph, inputs):
    for node in graph.graph.nodes:
        if node.target is torch.ops.aten.tanh_backward.default:
            node.target = torch.ops.aten.mul.Tensor
    graph.recompile()
    return graph.forward


def no_compiler(graph, inputs):
    raise OSError("no compiler")


def crashing(graph, inputs):
    return lambda *_: 1 / 0


def with_backward(compiler):
    return aot_autograd(fw_compiler=as_it_is, bw_compiler=compiler)


BOXED = pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")


@BOXED
@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (without_tanhs_gradient, "the gradient of .* differs"),
        slow(no_compiler, "no compiler"),
        slow(crashing, "division by zero"),
    ],
)
def test_a_bad_backward_pass_is_never_used(use, compiler, reason):
    use(with_backward(compiler))
    spec = spec_with(balancing_by_parameter)
    with pytest.warns(UserWarning, match=rf"without torch\.compile: {reason}"):
        found = outcome(spec, compile=True)
    torch.testing.assert_close(found, outcome(spec), rtol=0, atol=1e-6)


@pytest.mark.parametrize("recompute", [False, slow(True)])
def test_a_graph_that_first_appears_late_is_checked_too(use, recompute):
    def late(block, x, layout):
        return block.up(x).sin() if block.calls else block.up(x)

    class SwitchOn(lmloom.Callback):
        def on_step(self, progress):
            for layer in progress.model.encoder.layers:
                layer.calls = int(progress.step >= 9)

    use(cosine_for_sine)
    spec = spec_with(late, steps=12, recompute=recompute) | {"callback": [SwitchOn()]}
    with pytest.warns(UserWarning, match=r"without torch\.compile: output 0 differs"):
        found = outcome(spec, compile=True)
    torch.testing.assert_close(found, outcome(spec), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_a_right_compiler_is_kept_and_its_checks_leave_no_trace(use, recompute):
    runs = []

    def counting(graph, inputs):
        return lambda *tensors: (runs.append(1), graph(*tensors))[1]

    use(counting)
    spec = tiny(regularizer=DROPOUT, train={"steps": 20, "recompute": recompute})
    train(spec, "plain")
    spec["train"]["compile"] = True
    interrupt(spec, "compiled", at=5)
    train(spec, "compiled", resume=True)
    assert len(runs) > 20
    assert_same_checkpoints("plain", "compiled")


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("idiom", IDIOMS)
def test_any_idiom_is_compiled_rightly_or_not_at_all(use, idiom, recompute):
    use("aot_eager")
    spec = spec_with(idiom, recompute=recompute)
    with warnings.catch_warnings(action="ignore"):
        found = outcome(spec, compile=True)
    torch.testing.assert_close(found, outcome(spec), rtol=1e-4, atol=1e-5)


def test_recomputing_changes_no_bit(encoder):
    norm = {"type": "batch-norm", "sites": ["hidden"]}
    for recompute in (False, True):
        spec = tiny(encoder=encoder, regularizer=[*DROPOUT, norm], train={"recompute": recompute})
        train(spec, str(recompute))
    assert_same_checkpoints("False", "True")


def test_recomputing_keeps_far_less_for_the_backward_pass():
    spec, ids = tiny(encoder={"layers": 4}), random_ids(256, 16)

    def kept(model):
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            hidden = model.advance(ids)[0]
        assert hidden.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.key_averages())

    assert at_the_start(spec, kept, recompute=True) < at_the_start(spec, kept, recompute=False) / 5


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_compiling_changes_no_result_and_leaves_no_trace():
    spec = tiny(**SGD)
    model = train(spec, overrides={"train.compile": True})
    torch.testing.assert_close(model.state_dict(), train(spec).state_dict())
    assert not any(
        {"forward", "encode", "_summed_loss"} & vars(each).keys() for each in model.modules()
    )


def test_training_goes_on_if_compiling_fails(monkeypatch):
    def broken(graph, inputs):
        raise OSError("no compiler")

    monkeypatch.setattr("torch.compile", functools.partial(torch.compile, backend=broken))
    with pytest.warns(UserWarning, match=r"without torch\.compile"):
        model = train(tiny(train={"compile": True}))
    assert_same_weights(model, train(tiny()))
