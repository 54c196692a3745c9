"""Two nodes under torchrun: network namespaces joined to each other and to nothing else."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tomli_w

import lmloom
from support import SGD, sentences, tiny, train
from team import assert_alike


def inside(node):
    return ["nsenter", f"--target={node.pid}", "--user", "--net", "--preserve-credentials"]


@contextlib.contextmanager
def namespace(*command):
    """A process that keeps it open."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, "sh", "-c", "echo; cat"], **pipes) as keeper:
        if not keeper.stdout.readline():
            pytest.skip("this system does not allow network namespaces")
        yield keeper


@pytest.fixture
def nodes():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("it needs Linux's unshare, nsenter and ip")
    with (
        namespace("unshare", "--map-root-user", "--net") as first,
        namespace(*inside(first), "unshare", "--net") as second,
    ):
        cable = f"ip link add wire0 type veth peer name wire1 netns {second.pid}"
        subprocess.run([*inside(first), *cable.split()], check=True)
        for rank, node in enumerate((first, second)):
            script = f"ip addr add 192.0.2.{rank + 1}/24 dev wire{rank}; ip link set wire{rank} up"
            subprocess.run([*inside(node), "sh", "-ec", f"{script}; ip link set lo up"], check=True)
        yield first, second


def launch(nodes, *flags):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-port=29500"]
    command += ["--master-addr=192.0.2.1"]
    job = ["-m", "lmloom", "train", "model.toml", "--out=run", "--resume", *flags]
    return [
        subprocess.Popen(
            [*inside(node), *command, f"--node-rank={rank}", *job],
            env=os.environ | {"GLOO_SOCKET_IFNAME": f"wire{rank}", "LMLOOM_CACHE": f"cache{rank}"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, node in enumerate(nodes)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "victim"), [("ddp", 0), ("fsdp", 1)])
def test_a_run_outlives_the_death_of_a_node(nodes, parallel, victim):
    Path("input.txt").write_text(sentences(200))
    options = {"steps": 60, "save_every": 2, "parallel": parallel}
    spec = tiny(**SGD, data={"train": "input.txt"}, train=options)
    Path("model.toml").write_text(tomli_w.dumps(spec))
    launchers = launch(nodes)
    while not Path("run/latest.safetensors").exists():
        assert all(each.poll() is None for each in launchers)
        time.sleep(0.01)
    doomed = psutil.Process(launchers[victim].pid)
    for process in (*doomed.children(recursive=True), doomed):
        process.kill()
    errors = [each.communicate(timeout=120)[1] for each in launchers]
    assert "another process of this run has stopped" in errors[1 - victim]
    assert not lmloom.read_run("run")["finished"]

    for each in launch(nodes):
        errors = each.communicate(timeout=200)[1]
        assert each.returncode == 0, errors
    assert_alike("run", train(spec))
