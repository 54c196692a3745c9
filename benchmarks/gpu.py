"""Training, generation, LoRA, a budget and a trial on a GPU, each checked and beside a plain peer.

Nothing is downloaded. The models have random weights, and the text is Python's own source.
"""

import argparse
import contextlib
import importlib
import lzma
import math
import os
import re
import statistics
import sys
import sysconfig
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import peft
import tokenizers
import torch
import transformers

import generation
import harness
import lmloom
import lmloom_analysis
import step


class Sizes(NamedTuple):
    step_case: str
    llama: dict[str, int]
    new_tokens: int
    lora_batch: tuple[int, int]  # rows and tokens
    lora_steps: tuple[int, int]  # those that warm up, and all
    text_bytes: int
    budget: int  # seconds
    trial: str  # its budget


def llama(symbols: int, width: int, hidden: int, layers: int, heads: int) -> dict[str, int]:
    return {
        "vocab_size": symbols,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 3,
    }


# The step is that of GPT-2 small, and the Llama has the shape of SmolLM2-135M.
FULL = Sizes("gpu", llama(49_152, 576, 1536, 30, 9), 64, (8, 512), (10, 30), 20_000_000, 30, "150s")
TINY = Sizes("gpu-tiny", llama(300, 24, 32, 1, 3), 12, (2, 16), (1, 10), 20_000, 3, "5e8 FLOPs")


class WrongResultError(Exception):
    pass


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise WrongResultError(otherwise)


def save_text(size: int) -> None:
    library, text = Path(sysconfig.get_path("stdlib")), ""
    for path in sorted(library.glob("*.py")) + sorted(library.glob("[a-z]*/*.py")):
        if len(text) < size:
            text += path.read_text(encoding="ascii", errors="ignore")
    text = text[:size]
    cut = len(text) * 99 // 100
    Path("text.txt").write_text(text[:cut])
    Path("held_out.txt").write_text(text[cut:])
    Path("short.txt").write_text(text[:500_000])


def save_llama(shape: dict[str, int]) -> None:
    """Its tokenizer has the bytes, and made-up tokens to fill the vocabulary."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    names = ["<|endoftext|>", *sorted(byte_level.alphabet())]
    names += [f"w{number}" for number in range(shape["vocab_size"] - len(names))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(names[:1])
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **shape, bos_token_id=0, eos_token_id=0, tie_word_embeddings=True
    )
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    tokenizer.save("llama/tokenizer.json")


def peer_llama(dtype: torch.dtype) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained("llama", dtype=dtype).cuda()


def training(sizes: Sizes) -> None:
    case = sizes.step_case
    (symbols, *_, context, batch), warm, steps = step.CASES[case]
    rows = {row["step"]: row for row in step.train(case).history if "loss" in row}
    ours = (rows[steps]["seconds"] - rows[warm]["seconds"]) / (steps - warm)
    theirs = step.peer(case)
    print(f"  {batch * context / ours:,.0f} tokens/s: {theirs / ours:.2f} times a plain loop's")
    loss = rows[steps]["loss"]
    require(loss < 1.1 * math.log(symbols), f"the loss on random words is {loss}")


def generating(sizes: Sizes) -> None:
    tokens, widths = sizes.new_tokens, ("float32", "bfloat16")
    models = {width: lmloom.load("hf:llama", device="cuda", weights=width) for width in widths}
    peers = {width: peer_llama(getattr(torch, width)) for width in widths}
    for rows in (1, 16):
        prompts = [f"{number:02} times there was" for number in range(rows)]
        ids = torch.tensor([*map(models["float32"].tokenizer.encode, prompts)], device="cuda")
        for width in widths:
            race(models[width], peers[width], prompts, ids, tokens, f"{width}, batch of {rows}")
    # With random weights, tokens nearly tie. So the peer judges our text, and writes none.
    written = ids.new_tensor(generation.ours(models["float32"], prompts, tokens))
    with torch.no_grad():
        logits = peers["float32"](torch.cat([ids, written], 1)).logits[:, -tokens - 1 : -1]
    gap = (logits[..., 1:].amax(-1) - logits.gather(-1, written[..., None])[..., 0]).max().item()
    require(gap < 1e-3, f"a greedy token is {gap:.3g} nats behind the best of transformers")


def race(model, peer, prompts: list[str], ids: torch.Tensor, tokens: int, title: str) -> None:
    def ours() -> None:
        generation.ours(model, prompts, tokens)

    def theirs() -> None:
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
        peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options).tolist()

    own, others = (seconds[1:] for seconds in harness.rounds(3, ours, theirs))  # One warms up.
    speed = len(prompts) * tokens / statistics.median(own)
    print(f"  {title}: {speed:,.0f} tokens/s, {harness.ratio(others, own)} as transformers")


def lora(sizes: Sizes) -> None:
    (rows, tokens), (warm, steps) = sizes.lora_batch, sizes.lora_steps
    spec = {
        "model": {"from": "hf:llama", "context": tokens},
        "data": {"type": "text", "train": "short.txt", "validation": 0.01},
        "adapter": [{"type": "lora", "rank": 8, "alpha": 16}],
        "optimizer": {"type": "adamw", "lr": 1e-3},
        "train": {"steps": steps, "eval_every": steps, "batch_size": rows, "device": "cuda"},
    }
    model = lmloom.train(spec, progress=False)
    log = {row["step"]: row for row in model.history if "loss" in row}
    ours = (log[steps]["seconds"] - log[warm]["seconds"]) / (steps - warm)

    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    peer = peft.get_peft_model(peer_llama(torch.float32), settings)
    optimizer = torch.optim.AdamW([p for p in peer.parameters() if p.requires_grad], fused=True)
    ids, clock = torch.randint(256, (rows, tokens), device="cuda"), []
    for count in (warm, steps - warm):
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = peer(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
        torch.cuda.synchronize()
        clock.append(time.perf_counter())
    theirs = (clock[1] - clock[0]) / (steps - warm)
    print(f"  {rows * tokens / ours:,.0f} tokens/s: {theirs / ours:.2f} times PEFT's")

    text = {"text": Path("short.txt").read_text()[-4 * tokens :]}
    base = lmloom.load("hf:llama", device="cuda")
    before, after = (each.evaluate(text, context=tokens)["loss"] for each in (base, model))
    require(after < before, f"the held-out loss went from {before} to {after}")


def budget(sizes: Sizes) -> None:
    spec = {
        "data": {"train": "text.txt", "validation": "held_out.txt"},
        "train": {"budget": f"{sizes.budget}s", "device": "cuda"},
    }
    model = lmloom.train(spec, progress=False)
    last, bits = model.history[-1], model.summary["validation"]["bits_per_byte"]
    # xz is charged what the held-out text adds to as much of the rest as it can remember.
    known, new = Path("text.txt").read_bytes()[-(2**23) :], Path("held_out.txt").read_bytes()
    xz = 8 * (len(lzma.compress(known + new)) - len(lzma.compress(known))) / len(new)
    print(f"  {last['step']:,} steps took {last['seconds'] / sizes.budget:.2f} of {sizes.budget} s")
    print(f"  {bits:.3f} bits per byte: {bits / xz:.2f} times those of xz")
    require(bits < 8, f"{bits} bits per byte is no better than a guess")


def trial(sizes: Sizes) -> None:
    spec = {
        "data": {"train": "text.txt", "validation": "held_out.txt"},
        "train": {"device": f"cuda:{torch.cuda.device_count() - 1}"},
    }
    if sizes is TINY:
        spec |= shortened_trial()
        spec["train"]["batch_size"] = 4
    options = {"candidates": ["encoder.feed_forward.activation=gelu"], "progress": False}
    start, allowed = time.perf_counter(), sizes.trial
    try:
        result = lmloom_analysis.trial(spec, "trial", budget=allowed, **options)
    except lmloom.LmloomError as error:  # A slower GPU needs longer, and the error says how long.
        if not (advice := re.search(r'Give it "?(.+?)"? or more', str(error))):
            raise
        start, allowed = time.perf_counter(), advice[1]
        result = lmloom_analysis.trial(spec, "longer", budget=allowed, **options)
    seconds, (found,) = time.perf_counter() - start, result["candidates"]
    print(f"  {seconds:.0f} s on a budget of {allowed}")
    print(f"  {found['verdict']}: {found['sentence']}")
    require(bool(found["sizes"]), "the candidate was not measured")
    arms = found["sizes"][-1]
    share = arms["candidate"]["flops"] / arms["baseline"]["flops"]
    print(f"  the candidate had {share:.3f} times the baseline's FLOPs")
    require(abs(share - 1) < 0.1, "the arms did not get the same")


def shortened_trial() -> dict[str, object]:
    """Let its runs be a few steps long, and return the tables of a model that suits them."""
    importlib.import_module("lmloom_analysis.trials.trial")
    for name, module in [*sys.modules.items()]:
        if name.startswith("lmloom_analysis.trials") and hasattr(module, "FEWEST_STEPS"):
            module.FEWEST_STEPS = 6
    sys.modules["lmloom_analysis.trials.design"]._SMALLEST_SIZE = 18
    return {
        "tokenizer": "byte",
        "model": {"context": 16, "embedding": "learned"},
        "encoder": {"width": 8, "layers": 1, "heads": 1},
        "optimizer": "adamw",
    }


CHECKS = {
    "training": training,
    "generation": generating,
    "lora": lora,
    "budget": budget,
    "trial": trial,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    parser.add_argument("--only", choices=CHECKS, action="append", help="run just this check")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device.")
    print(harness.machine(gpu=True))
    transformers.logging.disable_progress_bar()
    sizes, failed = TINY if options.tiny else FULL, []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["LMLOOM_CACHE"] = str(Path(scratch, "cache"))
        save_text(sizes.text_bytes)
        save_llama(sizes.llama)
        for name in options.only or CHECKS:
            print(name, flush=True)
            start = time.perf_counter()
            try:
                CHECKS[name](sizes)
            except Exception:  # The other figures are still worth having.
                traceback.print_exc()
                failed.append(name)
            torch.cuda.empty_cache()
            outcome = "failed" if name in failed else "passed"
            print(f"  {outcome} in {time.perf_counter() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
