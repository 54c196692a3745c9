"""The commands that only list things, beside a bare `import torch`."""

import functools

import harness

JOBS = {
    "import torch": ["-c", "import torch"],
    "lmloom list": ["-m", "lmloom", "list"],
    "lmloom --help": ["-m", "lmloom", "--help"],
}


def main() -> None:
    medians = harness.medians(9, *(functools.partial(harness.process, *a) for a in JOBS.values()))
    print(harness.machine())
    for name, median in zip(JOBS, medians, strict=True):
        print(f"{name:14} {median:.3f} s  {median / medians[0]:.2f} of the first")


if __name__ == "__main__":
    main()
