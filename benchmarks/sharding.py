"""Peak memory and speed of each process under torchrun, with the model whole and in shards.

A process's memory is sampled as it trains, saves and resumes. It counts what the process has
written to, and not the files that it maps, which the system may drop at any time.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import harness

SETTINGS = [
    *("tokenizer.type=byte", "model.context=64", "model.embedding=learned", "encoder.width=1024"),
    *("data.validation=0.001", "train.batch_size=4", "train.device=cpu", "train.eval_every=4"),
]


def launch(processes: int, *arguments: str) -> list[float]:
    """The peak gigabytes of each process."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--master-addr=127.0.0.1", "-m", "lmloom", "train", "--json", *arguments]
    launcher, peaks = psutil.Popen(command, stdout=subprocess.DEVNULL), {}
    while launcher.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for worker in launcher.children():
                memory = worker.memory_info()
                peaks[worker.pid] = max(peaks.get(worker.pid, 0), memory.rss - memory.shared)
        time.sleep(0.02)
    if launcher.returncode:
        sys.exit("the run failed")
    return [peak / 1e9 for peak in peaks.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to lmloom train.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--ways", nargs="+", default=["1:ddp", "2:ddp", "2:fsdp", "4:fsdp"])
    options, flags = parser.parse_known_args()
    flags += [f"--set={each}" for each in (*SETTINGS, f"encoder.layers={options.layers}")]
    print(harness.machine())
    for processes, parallel in (way.split(":") for way in options.ways):
        with tempfile.TemporaryDirectory() as scratch:
            own = [f"--data={options.text}", f"--out={scratch}", f"--set=train.parallel={parallel}"]
            peaks = launch(int(processes), "--set=train.steps=4", *own, *flags)
            rows = [*map(json.loads, Path(scratch, "metrics.jsonl").read_text().splitlines())]
            resumed = launch(int(processes), "--set=train.steps=5", "--resume", *own, *flags)
        first, last = rows[0], next(row for row in rows if row["step"] == 4)
        rate = (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])
        print(
            f"{processes} x {parallel}: {min(peaks):.2f} to {max(peaks):.2f} GB, "
            f"{max(resumed):.2f} on resuming, {rate:.0f} tokens/s, "
            f"validation loss {rows[-1]['validation']['loss']:.6f}"
        )


if __name__ == "__main__":
    main()
