"""What lmloom assumes of torch's devices, with the CPU or a mock standing in for them."""

import datetime
import socket

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import lmloom
from lmloom import World
from lmloom._runtime import devices, distributed
from support import python, random_ids, scrambled, tiny


@pytest.fixture
def machine(monkeypatch):
    def having(gpus=0, usable=True, mps=0, sound=True):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus and usable))
        monkeypatch.setattr(torch.mps, "device_count", lambda: mps)
        monkeypatch.setattr(devices, "agrees_with_cpu", lambda device: sound)

    return having


@pytest.mark.parametrize(
    ("hardware", "chosen"),
    [({"gpus": 1, "mps": 1}, "cuda"), ({"mps": 1}, "mps"), ({"gpus": 1, "usable": False}, "cpu")],
)
def test_auto_takes_a_usable_gpu_then_mps_then_the_cpu(machine, hardware, chosen):
    machine(**hardware)
    assert devices.pick_device("auto").type == chosen


def test_mps_that_disagrees_with_the_cpu_is_never_used(machine):
    machine(mps=1, sound=False)
    with pytest.warns(UserWarning, match="MPS disagrees with the CPU"):
        assert devices.pick_device("auto").type == "cpu"
    with pytest.raises(lmloom.LmloomError, match="MPS disagrees with the CPU"):
        devices.pick_device("mps")


def test_the_probe_notices_a_wrong_gradient(monkeypatch):
    agrees, cpu = devices.agrees_with_cpu.__wrapped__, torch.device("cpu")
    with torch.no_grad():
        assert agrees(cpu)
    slopes, gelu = iter([0, 0.1]), F.gelu
    monkeypatch.setattr(F, "gelu", lambda x: gelu(x) + next(slopes) * (x - x.detach()))
    assert not agrees(cpu)


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    [
        "pass",
        "cudnn.allow_tf32 = False",
        "cudnn.rnn.fp32_precision = 'ieee'",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_tf32_is_off_in_evaluation_whichever_flag_the_user_has_set(choice):
    python(
        "-c",
        f"""
import torch, lmloom
from torch.backends import cudnn
{choice}
torch.cuda.is_initialized = lambda: True
flags = lambda: (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
before = flags()
with lmloom.inference(torch.nn.Identity()):
    assert flags() == ("ieee", "ieee")
assert flags() == before
""",
    )


@pytest.mark.parametrize(("device", "shared"), [("cpu", True), ("meta", False)])
def test_off_the_cpu_grouped_heads_are_repeated_for_float32(monkeypatch, device, shared):
    attend, seen = F.scaled_dot_product_attention, []

    def watched(q, k, *others, **options):
        seen.append((options["enable_gqa"], k.shape[1]))
        return attend(q, k, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    model = lmloom.build(tiny(encoder={"heads": 4, "layers": 1, "attention": {"kv_heads": 2}}))
    model.to(device).advance(random_ids(1, 5).to(device))
    assert seen == [(shared, 2 if shared else 4)]


def test_repeating_grouped_heads_changes_no_output(monkeypatch):
    model = scrambled(tiny(encoder={"heads": 4, "attention": {"kv_heads": 2}}))
    shared = model.advance(random_ids(2, 5))[0]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    torch.testing.assert_close(model.advance(random_ids(2, 5))[0], shared)


def test_processes_wait_for_each_other_for_days(monkeypatch):
    waits = []
    for name in ("init_process_group", "new_group"):
        monkeypatch.setattr(dist, name, lambda *_, timeout, **__: waits.append(timeout))
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: None)
    with World(0, 2).initialized(torch.device("cpu")):
        World(0, 2).total(1)
    assert [each >= datetime.timedelta(days=1) for each in waits] == [True, True]


@pytest.fixture
def launched(machine, monkeypatch):
    """The GPU that each process takes, given its host and its variables. RANK is its place."""

    def gpus_taken(processes, gpus):
        machine(gpus=gpus)
        said, taken = {}, []

        def gather(values, own, group):
            said[rank] = own
            values[:] = [said.get(other) for other in range(len(values))]

        monkeypatch.setattr(dist, "all_gather_object", gather)
        for name in ("init_process_group", "new_group"):
            monkeypatch.setattr(dist, name, lambda *_, **__: None)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: taken.append(device.index))
        for rank, (host, variables) in enumerate(processes):
            with monkeypatch.context() as patch:
                patch.setattr(socket, "gethostname", lambda host=host: host)
                patch.setattr("os.environ", variables)
                with World(rank, len(processes)).initialized(torch.device("cuda")) as device:
                    assert device.index == taken[rank]
        return taken

    yield gpus_taken
    distributed._hosts.cache_clear()


@pytest.mark.parametrize(
    ("processes", "gpus", "taken"),
    [
        ([("a", {"LOCAL_RANK": "1"}), ("a", {"LOCAL_RANK": "0"})], 2, [1, 0]),
        ([(host, {}) for host in "aabb"], 2, [0, 1, 0, 1]),
        ([(host, {}) for host in "abab"], 2, [0, 0, 1, 1]),
        ([("a", {"SLURM_LOCALID": "0"})] * 2, 2, [0, 1]),
        ([("a", {"CUDA_VISIBLE_DEVICES": "0"})] * 2, 1, [0, 0]),
        ([("a", {"CUDA_VISIBLE_DEVICES": n, "LOCAL_RANK": n}) for n in "01"], 1, [0, 0]),
        ([("a", {"CUDA_VISIBLE_DEVICES": n}) for n in ("0,1", "0,1", "2,3")], 2, [0, 1, 0]),
    ],
    ids=["torchrun", "blocks", "cyclic", "one task", "confined", "one each", "two halves"],
)
def test_each_process_takes_a_gpu_of_its_own(launched, processes, gpus, taken):
    assert launched(processes, gpus) == taken


def test_more_processes_than_gpus_are_refused(launched):
    with pytest.raises(lmloom.LmloomError, match="more processes than GPUs"):
        launched([("a", {})] * 3, gpus=2)


def test_the_matrices_that_time_a_gpu_grow_until_its_latency_hardly_counts(monkeypatch):
    def seconds(size, device, bfloat16):
        return 50e-6 + 2 * size**3 / 6e14

    monkeypatch.setattr(devices, "_product_seconds", seconds)
    assert devices._measured(torch.device("cuda"), True) == pytest.approx(6e14, rel=0.03)
