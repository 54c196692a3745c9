"""Steps of fine-tuning MiniLM on SICK, beside a plain transformers loop with dynamic padding."""

import argparse
import random
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import harness
import lmloom

NAME, BATCH_SIZE = "sentence-transformers/all-MiniLM-L6-v2", 32
COLUMNS = {"text": ("sentence_A", "sentence_B"), "label": "entailment_judgment"}


def ours(examples: list[lmloom.Example]) -> float:
    """The seconds of the steps, by the run's own clock. Neither side is charged for tokenising."""
    rows = [(*COLUMNS["text"], COLUMNS["label"]), *(e.texts + e.targets for e in examples)]
    table = "\n".join(map("\t".join, rows))
    spec = {
        "data": {"type": "table", "train": {"text": table}, "validation": 0, **COLUMNS},
        "model": {"from": f"hf:{NAME}"},
        "train": {"epochs": 1, "batch_size": BATCH_SIZE, "eval_every": 10**6, "device": "cpu"},
    }
    return float(lmloom.train(spec, progress=False).history[-1]["seconds"])


def peer(examples: list[lmloom.Example]) -> float:
    """Without dropout on attention weights, which ours lacks."""
    labels = sorted({example.targets for example in examples})
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForSequenceClassification.from_pretrained(
        NAME, num_labels=len(labels), attention_probs_dropout_prob=0
    ).train()
    optimizer, batches = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for start in range(0, len(examples), BATCH_SIZE):
        group = examples[start : start + BATCH_SIZE]
        inputs = tokenizer([example.texts for example in group], padding=True, return_tensors="pt")
        batches.append((inputs, torch.tensor([labels.index(each.targets) for each in group])))

    def epoch() -> None:
        for inputs, targets in batches:
            model(**inputs, labels=targets).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

    return harness.medians(1, epoch)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="SICK_train.txt")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(harness.machine())
    reader = lmloom.get("data", "table")(train=options.file, **COLUMNS)
    everything = list(reader.examples(reader.train.sources()))
    for seed in range(options.rounds):
        examples = random.Random(seed).sample(everything, options.steps * BATCH_SIZE)
        own, theirs = (each(examples) / options.steps for each in (ours, peer))
        print(f"a step: lmloom {own:.3f} s, transformers {theirs:.3f} s: {theirs / own:.2f} times")


if __name__ == "__main__":
    main()
