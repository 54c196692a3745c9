"""Greedy generation with GPT-2 in float32, beside transformers: one prompt, and sixteen."""

import functools
import statistics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness
import lmloom

NAME, TOKENS, ROUNDS = "openai-community/gpt2", 48, 3
ANIMALS = "dog cat horse bird fish bear wolf fox lion mouse cow pig duck frog snake goat"


def peer(model, tokenizer, prompts: list[str]) -> list[list[int]]:
    ids = torch.tensor([[tokenizer.eos_token_id, *row] for row in tokenizer(prompts).input_ids])
    options = {"max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    with torch.inference_mode():
        written = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return written[:, ids.shape[1] :].tolist()


def main() -> None:
    print(harness.machine())
    model = lmloom.load(f"hf:{NAME}", device="cpu")
    theirs = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    weights = torch.ones(model.summary["parameters"])
    bandwidth = weights.nbytes / min(harness.rounds(9, weights.sum)[0])
    for count in (1, 16):
        prompts = [f"One day the {animal} went to the" for animal in ANIMALS.split()[:count]]
        ours = functools.partial(model.generate, prompts, max_tokens=TOKENS, temperature=0)
        other = functools.partial(peer, *theirs, prompts)
        assert [list(each.ids) for each in ours()] == other()
        own, peers = harness.rounds(ROUNDS, ours, other)
        passes = TOKENS / statistics.median(own)
        print(f"GPT-2, prompts: {count}: {harness.ratio(peers, own)}")
        print(
            f"  {count * passes:.1f} tokens/s, reading the weights at "
            f"{passes * weights.nbytes / bandwidth:.0%} of the memory's {bandwidth / 1e9:.0f} GB/s"
        )


if __name__ == "__main__":
    main()
