"""An epoch of DPO on distilgpt2, beside a plain loop over transformers with a reference model."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import harness

NAME, BATCH_SIZE, CONTEXT, BETA = "distilbert/distilgpt2", 8, 64, 0.1


def peer(file: Path) -> None:
    """It cuts examples by the same rule as lmloom does."""
    import torch
    import torch.nn.functional as F
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    policy, reference = (AutoModelForCausalLM.from_pretrained(NAME) for _ in range(2))
    optimizer, end = (
        torch.optim.AdamW(policy.parameters(), 1e-5, fused=True),
        tokenizer.eos_token_id,
    )
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    for start in range(0, len(rows), BATCH_SIZE):
        sequences, labels = [], []
        for row in rows[start : start + BATCH_SIZE]:
            prompt = tokenizer.encode(row["prompt"])
            answers = [[*tokenizer.encode(row[key]), end] for key in ("chosen", "rejected")]
            prompt = [end, *prompt[-max(CONTEXT - max(map(len, answers)), CONTEXT // 4) :]]
            for answer in answers:
                sequences.append(torch.tensor((prompt + answer)[: CONTEXT + 1]))
                labels.append(torch.tensor(([-100] * len(prompt) + answer)[: CONTEXT + 1]))
        ids = torch.nn.utils.rnn.pad_sequence(sequences, True)[:, :-1]
        targets = torch.nn.utils.rnn.pad_sequence(labels, True, -100)[:, 1:]

        def log_probs(model, ids=ids, targets=targets):
            logits = model(ids, use_cache=False).logits.flatten(0, 1)
            return -F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(ids).sum(1)

        with torch.no_grad():
            before = log_probs(reference)
        rewards = BETA * (log_probs(policy) - before)
        (-F.logsigmoid(rewards[::2] - rewards[1::2]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="JSON Lines: prompt, chosen, rejected")
    parser.add_argument("--pairs", type=int, default=128)
    parser.add_argument("--peer", action="store_true", help="be the peer's process")
    options = parser.parse_args()
    if options.peer:
        peer(options.file)
        return
    print(harness.machine())
    with tempfile.TemporaryDirectory() as scratch:
        lines = random.Random(0).sample(options.file.read_text().splitlines(), options.pairs)
        (data := Path(scratch, "pairs.jsonl")).write_text("\n".join(lines))
        settings = {"data.type": "preferences", "data.validation": 0, "model.from": f"hf:{NAME}"}
        settings |= {
            "model.context": CONTEXT,
            "data.too_long": "truncate",  # It cuts as the peer does.
            "train.batch_size": BATCH_SIZE,
            "train.eval_every": 10**6,
        }
        ours = harness.train(f"--data={data}", *(f"--set={k}={v}" for k, v in settings.items()))
        theirs = harness.process(__file__, data, "--peer")
    for name, run in (("lmloom", ours), ("transformers", theirs)):
        print(f"{name}: {run.seconds:.0f} s, {run.peak_bytes / 1e9:.2f} GB")
    print(f"{theirs.seconds / ours.seconds:.2f} times as fast")


if __name__ == "__main__":
    main()
