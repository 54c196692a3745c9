"""The default preset beside `xz -9`, in bits per byte on the last tenth of each text.

xz is charged only the bytes that the last tenth adds to its output for the other nine.
"""

import argparse
import lzma
from pathlib import Path

import harness


def xz_bits_per_byte(text: bytes, held_out: int) -> float:
    whole, seen = (len(lzma.compress(each, preset=9)) for each in (text, text[:-held_out]))
    return 8 * (whole - seen) / held_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    rows = []
    for path in parser.parse_args().texts:
        run = harness.train("--data", path, "--set=data.held_out_from=end")
        figures, text = run.summary["validation"], path.read_text("utf-8-sig").encode()
        rows.append(
            f"{path.name}: {len(text):,} bytes, {run.summary['parameters']:,} parameters, "
            f"{run.summary['steps']} steps, {run.seconds:.0f} s: {figures['bits_per_byte']:.3f} "
            f"bits per byte, xz {xz_bits_per_byte(text, figures['bytes']):.3f}"
        )
    print(harness.machine(), *rows, sep="\n")


if __name__ == "__main__":
    main()
