"""The steps between the runs: make prompts, have a classifier label pairs, and judge the result."""

import itertools
import json
import statistics
from pathlib import Path

import torch
import typer

import lmloom

HERE = Path(__file__).parent
SENTENCES, PROMPTS = HERE / "../data/sst2", HERE / "../data/prompts"
START = "hf:distilbert/distilgpt2"
JUDGE = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS, TOKENS = 4, 16  # of a prompt, and of an answer

app = typer.Typer(help=__doc__)


@app.command()
def prompts() -> None:
    """The first words of sentences, each in one split only."""
    PROMPTS.mkdir(exist_ok=True)
    seen: set[str] = set()
    for split, most in (("test", 256), ("valid", 64), ("train", None)):
        source = lmloom.Source(str(SENTENCES / f"{split}.csv"))
        texts = (row.text("text") for row in lmloom.records(source, columns={"text": "The header"}))
        openings = dict.fromkeys(" ".join(text.split()[:WORDS]) for text in texts)
        new = [opening for opening in openings if opening not in seen][:most]
        (PROMPTS / f"{split}.txt").write_text("\n".join(new) + "\n", encoding="utf-8")
        seen.update(new)


@app.command()
def pairs(count: int = 600, samples: int = 3) -> None:
    """Of several answers to each prompt, the most positive is chosen and the least rejected."""
    openings = _prompts("train")[:count]
    repeated = [opening for opening in openings for _ in range(samples)]
    answers = [
        each.text for each in lmloom.load(START).generate(repeated, max_tokens=TOKENS, seed=0)
    ]
    verdicts = lmloom.load(HERE / "runs/classifier").predict([*map(str.__add__, repeated, answers)])
    scored = [(v["probabilities"]["positive"], a) for v, a in zip(verdicts, answers, strict=True)]
    with (PROMPTS / "pairs.jsonl").open("w", encoding="utf-8") as file:
        for index, prompt in enumerate(openings):
            (_, rejected), *_, (_, chosen) = sorted(scored[index * samples :][:samples])
            print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=file)


@app.command()
def judge(models: list[str], split: str = "test", samples: int = 1) -> None:
    """The share of positive texts, the KL from distilgpt2, and the share of distinct word pairs."""
    openings, start, classifier = _prompts(split) * samples, lmloom.load(START), lmloom.load(JUDGE)
    for name in models:
        model = lmloom.load(name)
        answers = model.generate(openings, max_tokens=TOKENS, seed=0)
        texts = [opening + answer.text for opening, answer in zip(openings, answers, strict=True)]
        positive = statistics.fmean(v["label"] == "POSITIVE" for v in classifier.predict(texts))
        kl = (_log_prob(model, openings, answers) - _log_prob(start, openings, answers)) / len(
            texts
        )
        bigrams = [pair for answer in answers for pair in itertools.pairwise(answer.text.split())]
        distinct = len(set(bigrams)) / len(bigrams)
        print(f"{name}: {positive:.1%} positive, KL {kl:.1f} nats, {distinct:.0%} distinct")
        print(*(f"  {text!r}" for text in texts[:8]), sep="\n")


def _prompts(split: str) -> list[str]:
    return (PROMPTS / f"{split}.txt").read_text(encoding="utf-8").splitlines()


def _log_prob(model: lmloom.Model, prompts: list[str], answers: list[lmloom.Generation]) -> float:
    """Of the very tokens that were drawn, which encoding their text again may not give."""
    tokenizer, total = model.tokenizer, 0.0
    for prompt, answer in zip(prompts, answers, strict=True):
        drawn = [*answer.ids, *([tokenizer.eos] if answer.finish == "eos" else [])]
        ids = torch.tensor(
            [[tokenizer.bos, *tokenizer.encode(prompt), *drawn]], device=model.device
        )
        with lmloom.inference(model):
            hidden = model.advance(ids[:, :-1])[0][0, -len(drawn) :]
            total += model.token_log_probs(hidden, ids[0, -len(drawn) :]).sum().item()
    return total


if __name__ == "__main__":
    app()
