"""LoRA on 48 conversations of GSM8K, beside TRL with PEFT, which `pip install trl` brings.

Both start from the same adapter, and take the same batches in the same order, in float32.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import harness

NAME, COUNT, BATCH, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 48, 4, 1e-3


def spec(folder: Path) -> dict:
    import attrs

    import lmloom

    @attrs.frozen
    class InOrder(lmloom.Loader):
        """The file's own order."""

        def build(self, dataset, rows, steps, seed):
            return lambda step: dataset.batch(range(step * rows, (step + 1) * rows))

    return {
        "model": {"from": f"hf:{NAME}"},
        "data": {"type": "chat", "train": folder / "chats.jsonl", "validation": 0},
        "adapter": [{"type": "lora", "rank": 8, "alpha": 16}],
        "loader": InOrder(),
        "optimizer": {"type": "adamw", "lr": LR, "betas": [0.9, 0.999], "weight_decay": 0},
        "schedule": {"type": "constant", "warmup": 0},
        "train": {"epochs": 1, "batch_size": BATCH, "eval_every": 4, "device": "cpu"},
    }


def prepare(folder: Path) -> dict:
    import lmloom
    from lmloom_huggingface import export

    export(lmloom.build(spec(folder)), folder / "start", format="peft")
    return {}


def ours(folder: Path) -> dict:
    import lmloom

    start = time.perf_counter()
    model = lmloom.train(spec(folder), progress=False)
    losses = {row["step"]: row["loss"] for row in model.history if "loss" in row}
    return {"seconds": time.perf_counter() - start, "losses": [*losses.items()]}


def theirs(folder: Path, recompute: bool) -> dict:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    start = time.perf_counter()
    # AutoTokenizer would lose the rule for digits that the model was trained with.
    tokenizer, rows = transformers.PreTrainedTokenizerFast.from_pretrained(NAME), []
    for line in (folder / "chats.jsonl").read_text().splitlines():
        messages, options = json.loads(line)["messages"], {"return_dict": False}
        ids = tokenizer.apply_chat_template(messages, **options)[:-1]  # A line end follows EOS.
        asked = len(
            tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
        )
        rows.append({"input_ids": ids, "labels": [-100] * asked + ids[asked:]})
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    settings = trl.SFTConfig(
        output_dir=folder / "trl",
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        gradient_checkpointing=recompute,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = peft.PeftModel.from_pretrained(base, folder / "start", is_trainable=True)
    trainer = trl.SFTTrainer(model, settings, train_dataset=datasets.Dataset.from_list(rows))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    scored = [sum(label >= 0 for label in row["labels"]) for row in rows]
    return {
        "seconds": time.perf_counter() - start,
        "losses": [row["loss"] for row in trainer.state.log_history if "loss" in row],
        "targets": [sum(scored[i : i + BATCH]) for i in range(0, COUNT, BATCH)],
    }


JOBS = {
    "prepare": prepare,
    "lmloom": ours,
    "TRL": lambda folder: theirs(folder, recompute=True),
    "TRL without gradient checkpointing": lambda folder: theirs(folder, recompute=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="GSM8K's training set, as lines of `messages`")
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        print(json.dumps(JOBS[arguments.job](arguments.path)))
        return
    print(harness.machine())
    with tempfile.TemporaryDirectory() as folder, arguments.path.open() as lines:
        Path(folder, "chats.jsonl").write_text("".join(itertools.islice(lines, COUNT)))
        _, own, *peers = (harness.process(__file__, folder, f"--job={job}") for job in JOBS)
    steps, losses = zip(*own.summary["losses"], strict=True)
    print(f"lmloom: {own.summary['seconds']:.0f} s, {own.peak_bytes / 1e9:.2f} GB")
    print(f"  the mean loss up to the steps {steps}: {', '.join(f'{x:.4f}' for x in losses)}")
    for name, peer in zip([*JOBS][2:], peers, strict=True):
        found = peer.summary
        pairs = [*zip(found["losses"], found["targets"], strict=True)]
        spans = (pairs[start:stop] for start, stop in itertools.pairwise((0, *steps)))
        means = [sum(x * n for x, n in span) / sum(n for _, n in span) for span in spans]
        print(
            f"{name}: {found['seconds']:.0f} s, {peer.peak_bytes / 1e9:.2f} GB. Ours is "
            f"{found['seconds'] / own.summary['seconds']:.2f} times as fast, in "
            f"{own.peak_bytes / peer.peak_bytes:.0%} of the memory"
        )
        print(f"  the same means: {', '.join(f'{x:.4f}' for x in means)}")


if __name__ == "__main__":
    main()
