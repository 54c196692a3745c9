"""Training and encoding with byte-level BPE of 32,000 entries, beside tokenizers used directly."""

import argparse
from pathlib import Path

import tokenizers

import harness
import lmloom

SIZE, ROUNDS, CHUNK = 32_000, 5, 16_384


def peer(texts: list[str]) -> tokenizers.ByteLevelBPETokenizer:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, SIZE, min_frequency=0, show_progress=False)
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    text = "".join(file.read_text(encoding="utf-8") for file in parser.parse_args().files)
    texts = [text[start : start + CHUNK] for start in range(0, len(text), CHUNK)]
    megabytes, unfitted = len(text.encode()) / 1e6, lmloom.get("tokenizer", "bpe")(vocab_size=SIZE)
    print(harness.machine())
    own, peers = harness.rounds(ROUNDS, lambda: unfitted.fit(texts), lambda: peer(texts))
    print(f"BPE training on {megabytes:.1f} MB: {harness.ratio(peers, own)}")
    # Each round starts from a tokenizer that has not seen the text, so that no cache is warm.
    fitted, saved = unfitted.fit(texts), peer(texts).to_str()
    own, peers = harness.rounds(
        ROUNDS,
        lambda: list(type(fitted)(merges=fitted.merges).tokenize_many(texts)),
        lambda: [
            each.ids for each in tokenizers.Tokenizer.from_str(saved).encode_batch_fast(texts)
        ],
    )
    print(f"BPE encoding: {harness.ratio(peers, own)}, {megabytes / min(own):.1f} MB/s")


if __name__ == "__main__":
    main()
