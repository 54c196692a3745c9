"""The regression head of examples/ideas on SICK's relatedness, beside a plain transformers loop."""

import argparse
import math
import random
import sys
from pathlib import Path

import torch
import transformers

import lmloom

IDEAS = Path(__file__).parents[1] / "examples/ideas"
sys.path.insert(0, str(IDEAS / "src"))
from lmloom_ideas.regression import Regression  # noqa: E402

FILES = {"train": "train", "validation": "trial", "test": "test_annotated"}


def peer(spec: lmloom.Spec, train: list[lmloom.Example], test: list[lmloom.Example]) -> float:
    """The same model, batch size, epochs, learning rate and schedule."""
    torch.manual_seed(spec.seed)
    name, size, epochs = spec.model.from_.parts[1], spec.train.batch_size, round(spec.train.epochs)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
    optimizer = torch.optim.AdamW(model.parameters(), spec.optimizer.lr, fused=True)
    steps = epochs * math.ceil(len(train) / size)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def batches(examples):
        for start in range(0, len(examples), size):
            group = examples[start : start + size]
            inputs = tokenizer([each.texts for each in group], padding=True, return_tensors="pt")
            yield inputs, torch.tensor([float(each.targets[0]) for each in group])

    model.train()
    for epoch in range(epochs):
        for inputs, scores in batches(random.Random(epoch).sample(train, len(train))):
            model(**inputs, labels=scores).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    with lmloom.inference(model):
        pairs = [torch.stack([model(**x).logits[:, 0], scores]) for x, scores in batches(test)]
    return torch.cat(pairs, 1).corrcoef()[0, 1].item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with SICK_train.txt and the other two files")
    folder = parser.parse_args().folder
    files = {split: folder / f"SICK_{name}.txt" for split, name in FILES.items()}
    overrides = {f"data.{split}": file for split, file in files.items()}
    # Both sides are measured at their last step.
    overrides |= {"head": Regression(reads="first", transform="tanh"), "train.eval_every": 10**6}
    model = lmloom.train(IDEAS / "specs/regression.toml", overrides=overrides)
    print(f"lmloom: Pearson's r is {model.evaluate(split='test')['pearson']:.3f} on the test split")
    train, test = (list(model.examples(files[split])) for split in ("train", "test"))
    print(f"transformers: {peer(model.spec, train, test):.3f}")


if __name__ == "__main__":
    main()
