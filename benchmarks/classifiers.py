"""The accuracy, size and speed of some classifiers on one labelled file."""

import argparse
import time

import harness
import lmloom


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()
    print(harness.machine())
    for name in options.models:
        model = lmloom.load(name, device="cpu")
        model.evaluate({"text": "text,label\nfine," + model.spec.head.labels[0]})  # to warm up
        start = time.perf_counter()
        figures = model.evaluate(options.file)
        speed = figures["examples"] / (time.perf_counter() - start)
        size = model.summary["parameters"]
        print(
            f"{name}: accuracy {figures['accuracy']:.3f}, {size:,} parameters, {speed:,.0f} texts/s"
        )


if __name__ == "__main__":
    main()
