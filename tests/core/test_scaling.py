"""What larger models need: less memory for activations, and steps that never wait for a GPU."""

import functools
import shutil
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

import lmloom
from lmloom._training.acceleration import recomputing
from lmloom._training.trainer import Trainer
from support import COMPILES, DROPOUT, SGD, assert_same_checkpoints, random_ids, tiny, train


def test_recomputing_changes_no_bit(encoder, tmp_path):
    norm = {"type": "batch-norm", "sites": ["hidden"]}
    for recompute in (False, True):
        spec = tiny(encoder=encoder, regularizer=[*DROPOUT, norm], train={"recompute": recompute})
        train(spec, str(recompute))
    assert_same_checkpoints(tmp_path / "False", tmp_path / "True")


def test_recomputing_keeps_far_less_for_the_backward_pass():
    model, ids = lmloom.build(tiny(encoder={"layers": 4})), random_ids(256, 16)

    def kept():
        with torch.profiler.profile(profile_memory=True) as profile:
            hidden = model.advance(ids)[0]
        assert hidden.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.key_averages())

    with recomputing(model.encoder):
        less = kept()
    assert less < kept() / 5


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
@COMPILES
def test_compiling_changes_no_result_and_leaves_no_trace():
    spec = tiny(**SGD)
    model = train(spec, overrides={"train.compile": True})
    torch.testing.assert_close(model.state_dict(), train(spec).state_dict())
    assert not any(
        {"forward", "encode", "_summed_loss"} & vars(each).keys() for each in model.modules()
    )


@COMPILES
def test_training_goes_on_if_compiling_fails(monkeypatch):
    def broken(graph, inputs):
        raise OSError("no compiler")

    monkeypatch.setattr("torch.compile", functools.partial(torch.compile, backend=broken))
    with pytest.warns(UserWarning, match=r"without torch\.compile"):
        model = train(tiny(train={"compile": True}))
    torch.testing.assert_close(model.state_dict(), train(tiny()).state_dict(), rtol=0, atol=0)


def test_the_advice_on_memory_can_be_taken_on_resuming():
    class Greedy(lmloom.Callback):
        def on_step(self, progress):
            if progress.step == 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")

    spec = tiny(optimizer="sgd", train={"batch_size": 9, "accumulate": 2})
    with pytest.raises(lmloom.LmloomError, match=r"train\.batch_size=3 --set train\.accumulate=6"):
        train(spec | {"callback": [Greedy()]}, "run")
    with pytest.raises(lmloom.LmloomError, match="batch_size was 9"):
        train(spec, "run", resume=True, overrides={"train.batch_size": 3})
    model = train(
        spec, "run", resume=True, overrides={"train.batch_size": 3, "train.accumulate": 6}
    )
    torch.testing.assert_close(model.state_dict(), train(spec).state_dict())


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_step_off_the_cpu_needs_no_cpu_tensor_and_reads_no_value(encoder, optimizer, monkeypatch):
    """Fake tensors refuse to mix devices, and have no values for the host to wait for."""
    for name in ("random_state", "set_random_state"):
        monkeypatch.setattr(f"lmloom._training.trainer.{name}", lambda *_: None)
    monkeypatch.setattr("torch.autocast", lambda *_, **__: torch.enable_grad())  # meta has none
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None
    )
    regularizers = [*DROPOUT, *({"type": t} for t in ("label-smoothing", "weight-decay"))]
    model = lmloom.build(tiny(encoder=encoder, optimizer=optimizer, regularizer=regularizers))
    model.to("meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        batch = lmloom.Batch.from_ids(torch.zeros(4, 17, dtype=torch.long, device="meta"))
        Trainer(model).update(batch)
        with pytest.raises(RuntimeError, match="device"):
            model.head.bias + torch.zeros(257)
    assert all(parameter.grad.is_meta for parameter in model.parameters())
