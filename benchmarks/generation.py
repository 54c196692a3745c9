"""Greedy generation with SmolLM2-135M and GPT-2, beside transformers and llama.cpp.

llama.cpp's `llama-bench` and `llama-quantize` are used if they are on the PATH. With `--text FILE`
it measures instead what narrow weights do to the perplexity.
"""

import argparse
import functools
import json
import shutil
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import attrs
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness
import lmloom
from lmloom._runtime.devices import has_bfloat16
from lmloom_huggingface import export

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
TOKENS, BATCH_TOKENS, PROMPT, ROUNDS = 128, 64, 512, 3
STORY = "Once upon a time there was"
WORDS = topics["specialnames"].split()
UNEVEN = [" ".join(WORDS[200 * i : 200 * i + 2 + 3 * i]) for i in range(16)]

FIRST_RUN = """
import sys, timeit, lmloom, psutil, tokenizers, torch
lmloom.load_tokenizer(sys.argv[1]), lmloom.Model
before = psutil.Process().memory_info().rss
model = lmloom.load(sys.argv[1], device="cpu", weights=sys.argv[2])
peak = next(int(row.split()[1]) * 1024 for row in open("/proc/self/status") if "VmHWM" in row)
write = lambda: model.generate("Once upon a time", max_tokens=16, temperature=0)
first, second = timeit.repeat(write, number=1, repeat=2)
print(f"{sys.argv[2]}: {sum(p.nbytes for p in model.parameters()) / 1e6:.0f} MB of weights,",
      f"{(peak - before) / 1e6:.0f} MB more at the peak, {first - second:.1f} s of compiling")
"""


@attrs.frozen
class Endless(lmloom.Processor):
    """Every contestant writes the same number of tokens."""

    eos: int

    def adjust_logits(self, logits, hypotheses):
        logits[:, self.eos] = -torch.inf
        return logits


def ours(model: lmloom.Model, prompts: list[str], tokens: int) -> list[list[int]]:
    endless = [Endless(model.tokenizer.eos)]
    found = model.generate(prompts, max_tokens=tokens, temperature=0, bos=False, processors=endless)
    return [list(each.ids) for each in found]


def theirs(model, tokenizer, prompts: list[str], tokens: int) -> list[list[int]]:
    rows = [{"input_ids": tokenizer.encode(prompt)} for prompt in prompts]
    inputs = padder(tokenizer.name).pad(rows, return_tensors="pt").to(model.device)
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    with torch.inference_mode():
        written = model.generate(**inputs, **lengths, do_sample=False, pad_token_id=tokenizer.eos)
    return written[:, -tokens:].tolist()


@functools.cache
def padder(name: str):
    return AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")


def llama_cpp(file: Path, prompt: int, tokens: int) -> float:
    """Its own figure, which leaves out the prompt and sampling. Flash attention makes it faster."""
    sizes = f"-p {prompt} -n {tokens} -r 1 -t {torch.get_num_threads()} -fa 1 -o json".split()
    output = subprocess.run(["llama-bench", "-m", file, *sizes], capture_output=True, check=True)
    return json.loads(output.stdout)[0]["avg_ns"] / 1e9


def gguf_files(model: lmloom.Model, folder: Path) -> dict[str, Path]:
    if not shutil.which("llama-bench"):
        print("llama.cpp is not on the PATH.")
        return {}
    files = {kind: folder / f"{kind}.gguf" for kind in ("F32", "Q8_0")}
    own = export(model, folder / "model.gguf", approximate=True)
    for kind, file in files.items():
        subprocess.run(["llama-quantize", own, file, kind], capture_output=True, check=True)
    return files


def timed(job: Callable[..., object], *arguments: object) -> Callable[[], float]:
    return lambda: timeit.timeit(lambda: job(*arguments), number=1)


def race(title: str, tokens: int, jobs: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    """They take turns, and each round starts with another."""
    names, rounds = [*jobs], []
    for start in range(ROUNDS):
        rounds.append({name: jobs[name]() for name in names[start:] + names[:start]})
    seconds = {name: [each[name] for each in rounds] for name in jobs}
    print(title)
    for name, own in seconds.items():
        print(f"  {name}: {tokens / statistics.median(own):.1f} tokens/s")
        for peer in (each for each in jobs if "lmloom" in name and "lmloom" not in each):
            print(f"      beside {peer}: {harness.ratio(seconds[peer], own)}")
    return seconds


def compare(name: str, widths: list[str], folder: Path | None) -> None:
    models = {f"lmloom {w}": lmloom.load(f"hf:{name}", device="cpu", weights=w) for w in widths}
    first = models[f"lmloom {widths[0]}"]
    # Without it in hardware, a batch or a prompt in bfloat16 takes transformers many minutes.
    dtypes = ["float32", "bfloat16"] if has_bfloat16(first.device) else ["float32"]
    peers = {
        f"transformers {w}": AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, w))
        for w in dtypes
    }
    files = gguf_files(first, folder) if folder else {}
    assert ours(first, UNEVEN, 8) == theirs(
        peers["transformers float32"], first.tokenizer, UNEVEN, 8
    )

    def jobs(prompts: list[str], tokens: int) -> dict[str, Callable[[], float]]:
        for model in models.values():  # To warm them up.
            ours(model, prompts, min(tokens, 12))
        for model in peers.values():
            theirs(model, first.tokenizer, prompts, min(tokens, 2))
        own = {k: timed(ours, model, prompts, tokens) for k, model in models.items()}
        return own | {
            k: timed(theirs, m, first.tokenizer, prompts, tokens) for k, m in peers.items()
        }

    def native(prompt: int, tokens: int) -> dict[str, Callable[[], float]]:
        return {
            f"llama.cpp {k}": functools.partial(llama_cpp, f, prompt, tokens)
            for k, f in files.items()
        }

    seconds = race(f"{name}, one prompt", TOKENS, jobs([STORY], TOKENS) | native(0, TOKENS))
    plain = torch.ones(first.summary["parameters"])
    bandwidth = plain.nbytes / min(harness.rounds(20, plain.sum)[0])
    for key, model in models.items():
        rate = TOKENS * sum(p.nbytes for p in model.parameters()) / statistics.median(seconds[key])
        print(f"  {key} reads its weights at {rate / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s")
    lengths = [len(first.tokenizer.encode(each)) for each in UNEVEN]
    title = f"{name}, 16 prompts of {min(lengths)} to {max(lengths)} tokens"
    race(title, 16 * BATCH_TOKENS, jobs(UNEVEN, BATCH_TOKENS))
    long = first.tokenizer.decode(first.tokenizer.encode(" ".join(WORDS))[:PROMPT])
    race(f"{name}, reading {PROMPT} tokens", PROMPT, jobs([long], 1) | native(PROMPT, 0))


def on_a_gpu() -> None:
    models = {
        w: lmloom.load(f"hf:{SMOL}", device="cuda", weights=w) for w in ("float32", "bfloat16")
    }
    peer = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).cuda()
    for prompts in ([STORY], UNEVEN):
        jobs = {f"lmloom {w}": timed(ours, model, prompts, TOKENS) for w, model in models.items()}
        jobs["transformers bfloat16"] = timed(
            theirs, peer, models["float32"].tokenizer, prompts, TOKENS
        )
        for job in jobs.values():
            job()
        race(f"{SMOL}, prompts: {len(prompts)}", len(prompts) * TOKENS, jobs)


def first_runs() -> None:
    """A new process that loads the model and writes, with nothing compiled yet."""
    for width in ("float32", "auto", "int8"):
        print(harness.process("-c", FIRST_RUN, f"hf:{SMOL}", width).output, end="")


def perplexities(text: str) -> None:
    for name in (SMOL, GPT2):
        for width in ("float32", "auto", "bfloat16", "int8"):
            model = lmloom.load(f"hf:{name}", device="cpu", weights=width)
            start = timeit.default_timer()
            perplexity = model.evaluate({"text": text}, context=512)["perplexity"]
            seconds = timeit.default_timer() - start
            print(f"{name}, {width}: perplexity {perplexity:.4f} in {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="measure only perplexity, on the start of this")
    parser.add_argument("--gpu", action="store_true", help="measure only SmolLM2, on a GPU")
    arguments = parser.parse_args()
    print(harness.machine(arguments.gpu))
    if arguments.gpu:
        on_a_gpu()
        return
    if arguments.text:
        perplexities(arguments.text.read_text()[:30_000])
        return
    first_runs()
    with tempfile.TemporaryDirectory() as scratch:
        compare(SMOL, ["auto", "float32", "int8"], Path(scratch))
    compare(GPT2, ["auto"], None)


if __name__ == "__main__":
    main()
