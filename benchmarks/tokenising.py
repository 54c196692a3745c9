"""From files to the token cache, beside tokenizers and tiktoken with the same vocabulary.

The peers get the text in memory, and write nothing. lmloom's time is that of a `train` of one step
with an empty cache, less that of the same command again. So it includes reading the files twice,
fingerprinting them, starting its processes and writing the shards.
"""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tiktoken
import tokenizers

import harness
import lmloom
from lmloom_tokenizers.bpe import WORDS

ROUNDS, CHUNK, BATCH = 3, 16_384, 256
TINY = ["train.steps=1", "data.validation=0", "encoder.width=16", 'data.document_separator=""']


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    files = parser.parse_args().files
    text = "".join(block for file in files for block in lmloom.Source(str(file)).blocks())
    texts = [text[start : start + CHUNK] for start in range(0, len(text), CHUNK)]
    batches = [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]
    bpe = lmloom.get("tokenizer", "bpe")(vocab_size=32_000).fit(texts[:: len(texts) // 600 + 1])
    ranks = {spelling: rank for rank, spelling in enumerate(bpe.vocabulary)}
    fastest = tiktoken.Encoding("ours", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={})
    assert fastest.encode_ordinary_batch(batches[0]) == list(bpe.tokenize_many(batches[0]))

    def by_tokenizers() -> None:
        engine = tokenizers.Tokenizer.from_str(bpe.tokenizer_json())
        for batch in batches:
            engine.encode_batch_fast(batch)

    def by_tiktoken() -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda text: fastest.encode_to_numpy(text, disallowed_special=()), texts))

    with tempfile.TemporaryDirectory() as scratch:
        lmloom.build({"tokenizer": bpe}).save(vocabulary := f"{scratch}/vocabulary")
        command = ["-m", "lmloom", "train", f"--out={scratch}/run", "--overwrite", "--json"]
        command += [f"--set={each}" for each in (*TINY, f"tokenizer.from={vocabulary}")]
        command += [f"--data={file}" for file in files]
        own, peers = [], []
        for number in range(ROUNDS):
            cold, warm = (
                harness.process(*command, LMLOOM_CACHE=f"{scratch}/{number}") for _ in "12"
            )
            own.append(cold.seconds - warm.seconds)
            peers.append([each[0] for each in harness.rounds(1, by_tokenizers, by_tiktoken)])
    megabytes = len(text.encode()) / 1e6
    print(f"{harness.machine()}\n{megabytes:.0f} MB: lmloom {megabytes / min(own):.1f} MB/s")
    for name, times in zip(("tokenizers", "tiktoken"), zip(*peers, strict=True), strict=True):
        print(f"{name} {megabytes / min(times):.1f} MB/s: lmloom is {harness.ratio(times, own)}")


if __name__ == "__main__":
    main()
