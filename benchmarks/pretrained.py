"""Scoring with GPT-2, beside transformers: many sentences, one whole command, and loading."""

import argparse
import json
from pathlib import Path

import harness

NAME, SENTENCE = "openai-community/gpt2", "The dog barked at the cat"
TOKENS_AT_ONCE = (512, 2048)  # The peer gets the better.

PEER_SCRIPT = f"""
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({NAME!r})
model = AutoModelForCausalLM.from_pretrained({NAME!r})
end = tokenizer.eos_token_id
ids = torch.tensor([[end, *tokenizer.encode({SENTENCE!r}), end]])
with torch.inference_mode():
    print(-model(ids, labels=ids).loss.item() * (ids.shape[1] - 1))
"""
IMPORTS = "import lmloom, lmloom_huggingface.source; lmloom.Model"


def peer_scores(model, tokenizer, texts: list[str], tokens_at_once: int) -> list[float]:
    """Sorted by length, so that there is next to no padding."""
    import torch
    import torch.nn.functional as F

    end = tokenizer.eos_token_id
    rows = [torch.tensor([end, *ids, end]) for ids in tokenizer(texts).input_ids]
    order, scores = sorted(range(len(rows)), key=lambda i: -len(rows[i])), {}
    while order:
        size = max(tokens_at_once // len(rows[order[0]]), 1)
        group, order = order[:size], order[size:]
        ids = torch.nn.utils.rnn.pad_sequence([rows[i] for i in group], True, -100)
        with torch.inference_mode():
            logits = model(ids[:, :-1].clamp(min=0), use_cache=False).logits
            nats = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        scores |= dict(zip(group, (-nats.view(len(group), -1).sum(1)).tolist(), strict=True))
    return [scores[i] for i in range(len(rows))]


def loading() -> None:
    """Before this process imports torch, as a child's peak starts at its parent's."""
    load = f"{IMPORTS}; m = lmloom.load('hf:{NAME}', device='cpu'); print(m.summary['parameters'])"
    bare, loaded = harness.process("-c", IMPORTS), harness.process("-c", load)
    ratio = (loaded.peak_bytes - bare.peak_bytes) / (4 * loaded.summary)
    print(f"loading peaks at {ratio:.2f} times the weights, above the imports")


def one_sentence(rounds: int) -> None:
    command = ["-m", "lmloom", "score", f"hf:{NAME}", SENTENCE, "--device=cpu"]
    ours, peer = harness.medians(
        rounds, lambda: harness.process(*command), lambda: harness.process("-c", PEER_SCRIPT)
    )
    print(f"one sentence: lmloom {ours:.2f} s, transformers {peer:.2f} s, {ours / peer:.2f} of it")


def many_sentences(texts: list[str], rounds: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import lmloom

    model = lmloom.load(f"hf:{NAME}", device="cpu")
    theirs = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    found, expected = (
        list(map(float, model.score(texts[:32]))),
        peer_scores(*theirs, texts[:32], 99),
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2)
    peers = (lambda size=size: peer_scores(*theirs, texts, size) for size in TOKENS_AT_ONCE)
    ours, *peer = harness.medians(rounds, lambda: model.score(texts), *peers)
    print(
        f"{len(texts):,} sentences lmloom {ours:.1f} s, transformers {min(peer):.1f} s: "
        f"{min(peer) / ours:.2f} times as fast"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="one of BLiMP's, for its 1,000 good sentences")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(harness.machine())
    loading()
    one_sentence(options.rounds)
    lines = options.file.read_text().splitlines()[:1000]
    many_sentences([json.loads(line)["sentence_good"] for line in lines], options.rounds)


if __name__ == "__main__":
    main()
