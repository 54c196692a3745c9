"""Greedy generation with SmolLM2-135M and GPT-2, beside transformers and llama.cpp's kernels.

Those are measured through `ollama`, if it is on the PATH. With `--text FILE` it measures instead
what narrow weights do to the perplexity, and with `--drafts` speculative decoding.
"""

import argparse
import contextlib
import functools
import inspect
import shutil
import statistics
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
import ollama
from lmloom._runtime.devices import has_bfloat16
from lmloom_huggingface import export

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
TOKENS, BATCH_TOKENS, PROMPT, ROUNDS = 128, 64, 512, 3
DRAFT_TOKENS = 256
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


def ours(
    model: lmloom.Model, prompts: list[str], tokens: int, draft: object = None
) -> list[list[int]]:
    endless = [Endless(model.tokenizer.eos)]
    found = model.generate(
        prompts, max_tokens=tokens, temperature=0, bos=False, processors=endless, draft=draft
    )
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


def served_by(server: ollama.Server, model: lmloom.Model) -> list[str]:
    """The names under which it has the model in 16 bits and in 8."""
    file = export(model, server.folder / "model.gguf", approximate=True)
    server.create("BF16", file)
    for kind in ("F16", "Q8_0"):
        server.create(kind, file, "--quantize", kind)
    return ["BF16", "F16", "Q8_0"]


def timed(job: Callable[..., object], *arguments: object) -> Callable[[], float]:
    return lambda: timeit.timeit(lambda: job(*arguments), number=1)


def race(
    title: str, tokens: int, jobs: dict[str, Callable[[], float]], rounds: int = ROUNDS
) -> dict[str, list[float]]:
    """They take turns, and each round starts with another."""
    names, seconds = [*jobs], {name: [] for name in jobs}
    for start in range(rounds):
        for name in names[start % len(names) :] + names[: start % len(names)]:
            seconds[name].append(jobs[name]())
    print(title)
    for name, own in seconds.items():
        print(f"  {name}: {tokens / statistics.median(own):.1f} tokens/s")
        for peer in (each for each in jobs if "lmloom" in name and "lmloom" not in each):
            print(f"      beside {peer}: {harness.ratio(seconds[peer], own)}")
    return seconds


def compare(name: str, widths: list[str], server: ollama.Server | None) -> None:
    models = {f"lmloom {w}": lmloom.load(f"hf:{name}", device="cpu", weights=w) for w in widths}
    first = models[f"lmloom {widths[0]}"]
    # Without it in hardware, a batch or a prompt in bfloat16 takes transformers many minutes.
    dtypes = ["float32", "bfloat16"] if has_bfloat16(first.device) else ["float32"]
    peers = {
        f"transformers {w}": AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, w))
        for w in dtypes
    }
    served = served_by(server, first) if server else []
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

    def native(prompt: str, tokens: int, counted: int) -> dict[str, Callable[[], float]]:
        def seconds(kind: str) -> float:
            return counted * server.seconds_per_token(kind, prompt, tokens)

        for kind in served:  # To load them.
            server.seconds_per_token(kind, STORY, 2)
        return {f"ollama {kind}": functools.partial(seconds, kind) for kind in served}

    seconds = race(
        f"{name}, one prompt", TOKENS, jobs([STORY], TOKENS) | native(STORY, TOKENS, TOKENS)
    )
    plain = torch.ones(first.summary["parameters"])
    bandwidth = plain.nbytes / min(harness.rounds(20, plain.sum)[0])
    for key, model in models.items():
        rate = TOKENS * sum(p.nbytes for p in model.parameters()) / statistics.median(seconds[key])
        print(f"  {key} reads its weights at {rate / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s")
    lengths = [len(first.tokenizer.encode(each)) for each in UNEVEN]
    title = f"{name}, 16 prompts of {min(lengths)} to {max(lengths)} tokens"
    race(title, 16 * BATCH_TOKENS, jobs(UNEVEN, BATCH_TOKENS))
    long = first.tokenizer.decode(first.tokenizer.encode(" ".join(WORDS))[:PROMPT])
    race(f"{name}, reading {PROMPT} tokens", PROMPT, jobs([long], 1) | native(long, 1, PROMPT))


def drafts() -> None:
    """The times are of whole calls, and each text is checked against that without a draft."""
    model = lmloom.load(f"hf:{SMOL}", device="cpu", weights="auto")
    passage = " ".join(topics["objects"].split()).partition("change. ")[2][:1300]
    wrong = passage.replace("garbage", "garbadge").replace("collect", "colect")
    code = inspect.getsource(statistics.median_low) + inspect.getsource(statistics.median_high)
    prompts = {
        "quoting": f"{passage}\n\nThe same passage again:\n\n{' '.join(passage.split()[:9])}",
        "editing prose": f"With typos:\n{wrong}\n\nWith the typos fixed:\n{passage[:100]}",
        "editing code": f"{code}\n# The same, with `data` renamed\n\ndef median_low(values):",
        "a story": STORY,
        "a history": "The history of the printing press begins in",
    }
    for title, prompt in prompts.items():
        (written,) = ours(model, [prompt], DRAFT_TOKENS)
        assert ours(model, [prompt], DRAFT_TOKENS, "lookup") == [written]
        text = "".join(map(chr, [*model.tokenizer.encode(prompt), *written]))
        ends = range(len(text) - DRAFT_TOKENS + 1, len(text) + 1)
        share = statistics.mean(text[end - 4 : end] in text[: end - 1] for end in ends)
        jobs = {"lmloom with lookup": timed(ours, model, [prompt], DRAFT_TOKENS, "lookup")}
        jobs["no draft"] = timed(ours, model, [prompt], DRAFT_TOKENS)
        title = f"{title}, where {share:.0%} of the 4-grams have come before"
        fast, plain = map(statistics.median, race(title, DRAFT_TOKENS, jobs).values())
        (reading,) = harness.medians(3, functools.partial(ours, model, [prompt], 1))
        print(f"  without reading the prompt: {(plain - reading) / (fast - reading):.2f} times")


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
    parser.add_argument("--drafts", action="store_true", help="measure only --draft lookup")
    parser.add_argument("--batch", action="store_true", help="measure only the 16 prompts")
    arguments = parser.parse_args()
    print(harness.machine(arguments.gpu))
    if arguments.gpu:
        on_a_gpu()
        return
    if arguments.batch:
        model = lmloom.load(f"hf:{SMOL}", device="cpu", weights="auto")
        peer = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        jobs = {"lmloom auto": timed(ours, model, UNEVEN, BATCH_TOKENS)}
        jobs["transformers float32"] = timed(theirs, peer, model.tokenizer, UNEVEN, BATCH_TOKENS)
        ours(model, UNEVEN, BATCH_TOKENS)
        race("16 prompts", 16 * BATCH_TOKENS, jobs)
        return
    if arguments.drafts:
        drafts()
        return
    if arguments.text:
        perplexities(arguments.text.read_text()[:30_000])
        return
    first_runs()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        server = shutil.which("ollama") and stack.enter_context(ollama.serving(Path(scratch)))
        compare(SMOL, ["auto", "int8"], server or None)
    compare(GPT2, ["auto"], None)


if __name__ == "__main__":
    main()
