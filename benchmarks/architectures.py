"""Experts, linear attention and latent attention: beside the dense transformer, and transformers.

All models have a width of 256 and run in float32. A training step is a whole one, with clipping and
the optimizer: ours is timed inside `lmloom.train`. Nothing goes through torch.compile.
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import attrs
import torch
import transformers
from tokenizers.implementations import ByteLevelBPETokenizer
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves

import harness
import lmloom
from generation import Endless

WIDTH, HEADS, WARM, TIMED, LR = 256, 4, 1, 3, 1e-3
TEXT = "\n".join(topics.values())[:200_000]

SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 4, "num_attention_heads": HEADS}
SIZES |= {"intermediate_size": 704, "num_key_value_heads": 2, "max_position_embeddings": 1024}
ROUTED = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
QWEN = ROUTED | {"num_experts": 16, "head_dim": 64}
DELTANET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTANET |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
LATENT = {"kv_lora_rank": 128, "q_lora_rank": 128, "num_key_value_heads": HEADS}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
FAMILIES = {
    "qwen3_moe": QWEN,
    "qwen3_next": QWEN | DELTANET | {"shared_expert_intermediate_size": 128},
    "lfm2": {"full_attn_idxs": [2], "block_auto_adjust_ff_dim": False},
    "deepseek_v3": ROUTED | LATENT | GROUPS,
}
# The last copies an expert's matrices for each token, so it is tried for one prompt only.
WAYS_WITH_EXPERTS = ("eager", "grouped_mm", "batched_mm")

Job = Callable[[], float]  # It returns its seconds.


def race(rounds: int, jobs: dict[Any, Job]) -> dict[Any, tuple[float, ...]]:
    """The seconds of each job in each round. They take turns, so a slow spell falls on all."""
    times = [[job() for job in jobs.values()] for _ in range(rounds)]
    return dict(zip(jobs, zip(*times, strict=True), strict=True))


def times_as_long(own: tuple[float, ...], other: tuple[float, ...]) -> str:
    return harness.ratio(own, other).replace("as fast", "as long")


class Enough(BaseException):
    """Ends a run whose steps have been timed."""


def our_step(spec: dict[str, Any], context: int, rows: int) -> float:
    """The median, without the steps whose FLOPs are counted. A long run has few of those."""
    clock, counted, seconds = [], set(), []

    @attrs.frozen
    class Clock(lmloom.Callback):
        def on_gradients(self, progress):
            if is_in_torch_dispatch_mode():
                counted.add(len(clock) + 1)

        def on_step(self, progress):
            clock.append(time.perf_counter())
            if len(clock) > WARM and len(clock) not in counted:
                seconds.append(clock[-1] - clock[-2])
            if len(seconds) == TIMED:
                raise Enough

    settings = {"steps": 60, "eval_every": 60, "batch_size": rows, "precision": "float32"}
    shared = {"data": {"type": "text", "train": {"text": TEXT}, "validation": 0}, "regularizer": []}
    overrides = {"model.context": context, "callback": [Clock()], "train.device": "cpu"}
    overrides |= {} if "from" in spec.get("model", {}) else {"model.embedding": "learned"}
    with contextlib.suppress(Enough):
        lmloom.train(shared | spec | {"train": settings}, overrides=overrides, progress=False)
    return statistics.median(seconds)


def transformer(optimizer: str = "adamw", layers: int = 2, **encoder: Any) -> dict[str, Any]:
    sizes = {"type": "transformer", "width": WIDTH, "layers": layers, "heads": HEADS}
    return {"tokenizer": "byte", "encoder": sizes | encoder, "optimizer": {"type": optimizer}}


def experts(rounds: int) -> None:
    blocks, context, rows = (
        {"moe": {"type": "moe", "experts": 16}, "mlp": {"type": "mlp", "expansion": 4}},
        256,
        16,
    )
    print(f"16 experts beside a dense block of equal FLOPs: 2 layers, {rows * context:,} tokens")
    for optimizer in ("adamw", "muon"):
        specs = {name: transformer(optimizer, feed_forward=part) for name, part in blocks.items()}
        seconds = race(
            rounds, {k: functools.partial(our_step, s, context, rows) for k, s in specs.items()}
        )
        ratio, own = times_as_long(seconds["moe"], seconds["mlp"]), seconds["moe"]
        print(f"  a step with {optimizer} takes {statistics.median(own):.3f} s: {ratio}")


def deltanet(rounds: int) -> None:
    """Each step has as many tokens, so a time that is linear in the context stays the same."""
    contexts, kinds, tokens = (1024, 2048, 4096), ("gated-deltanet", "multi-head"), 4096
    print(f"gated-deltanet beside multi-head: 1 layer, {tokens:,} tokens in each step")
    specs = {kind: transformer(layers=1, attention=kind) for kind in kinds}
    jobs = {
        (kind, size): functools.partial(our_step, specs[kind], size, tokens // size)
        for size, kind in itertools.product(contexts, kinds)
    }
    seconds = race(rounds, jobs)
    for context in contexts:
        own, other = (seconds[kind, context] for kind in kinds)
        print(f"  context {context:,}: {statistics.median(own):.3f} s, {times_as_long(own, other)}")
    for kind, context in itertools.product(kinds, contexts[1:]):
        growth = times_as_long(seconds[kind, context], seconds[kind, contexts[0]])
        print(f"  a token of {kind} at {context:,}, beside one at {contexts[0]:,}: {growth}")


def saved(family: str, folder: Path) -> None:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], 1024, show_progress=False, special_tokens=["</s>"])
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    settings = SIZES | FAMILIES[family] | ends | {"vocab_size": tokenizer.get_vocab_size()}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # Some start as zeros, such as a router.
        parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


def their_step(peer: Any, windows: torch.Tensor, steps: int = WARM + TIMED) -> float:
    optimizer = torch.optim.AdamW(peer.train().parameters(), LR, fused=True)
    clock = [time.perf_counter()]
    for ids in windows[:steps]:
        peer(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(clock[WARM:]))


def our_text(model: lmloom.Model, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    endless = [Endless(model.tokenizer.eos)]
    found = model.generate(prompts, max_tokens=tokens, temperature=0, bos=False, processors=endless)
    return [list(generation.ids) for generation in found]


@torch.inference_mode()
def their_text(peer: Any, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    written = peer.generate(ids, attention_mask=ids != 0, do_sample=False, **lengths)
    return written[:, -tokens:].tolist()


def timed(job: Callable[..., object], *arguments: object) -> float:
    return timeit.timeit(lambda: job(*arguments), number=1)


def report(title: str, rounds: int, ours: Job, theirs: Job) -> None:
    seconds = race(rounds, {"ours": ours, "theirs": theirs})
    ratio = harness.ratio(seconds["theirs"], seconds["ours"])
    print(f"  {title}: {statistics.median(seconds['ours']):.3f} s, {ratio}")


def compare(family: str, folder: Path, rounds: int) -> None:
    """For each task transformers runs its experts in whichever of its ways is the fastest."""
    saved(family, folder)
    ways = WAYS_WITH_EXPERTS if "num_experts_per_tok" in FAMILIES[family] else ("eager",)
    opened = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder)
    peers = {way: opened(experts_implementation=way, attn_implementation="sdpa") for way in ways}
    model = lmloom.load(f"hf:{folder}", device="cpu")
    ids = torch.tensor(model.tokenizer.encode(TEXT))
    windows = ids[: (WARM + TIMED) * 4 * 256].view(-1, 4, 256)
    uneven = [ids[100 * i : 100 * i + 2 + 3 * i].tolist() for i in range(16)]

    with torch.no_grad():
        hidden, state = model.advance(windows[0, :1])
        wanted = peers["eager"](windows[0, :1])
        error = (model.logits(hidden) - wanted.logits).abs().max().item()
    if error > 1e-3 or our_text(model, uneven, 8) != their_text(peers["eager"], uneven, 8):
        raise SystemExit(f"{family} is another model here: its logits differ by {error:.0e}")
    print(f"{family}, beside transformers: the same greedy text, and logits within {error:.0e}")
    layers = [vars(layer) for layer in wanted.past_key_values.layers]
    print(f"  the cache of 256 tokens: {size_of(state):,} bytes, and theirs {size_of(layers):,}")

    for prompts, tokens in (([uneven[2]], 128), (uneven, 32)):
        first = timed(our_text, model, prompts, tokens)  # It compiles kernels, and takes proofs.
        usable = ways if len(prompts) == 1 else ways[:2]
        way = fastest(
            {w: functools.partial(timed, their_text, peers[w], prompts, 8) for w in usable}
        )
        report(
            f"{tokens} tokens for {len(prompts)} of the prompts, beside {way}",
            rounds,
            functools.partial(timed, our_text, model, prompts, tokens),
            functools.partial(timed, their_text, peers[way], prompts, tokens),
        )
        print(f"    our first call took {first:.3f} s")

    steps = {w: functools.partial(their_step, peers[w], windows) for w in ways[:2]}
    way = min(steps, key=lambda way: steps[way](WARM + 1)) if len(steps) > 1 else "eager"
    spec = {"model": {"from": f"hf:{folder}"}, "optimizer": {"type": "adamw", "lr": LR}}
    ours = functools.partial(our_step, spec, 256, 4)
    report(f"a training step of 1,024 tokens, beside {way}", rounds, ours, steps[way])


def fastest(jobs: dict[str, Job]) -> str:
    seconds = race(2, jobs)
    return min(seconds, key=lambda name: min(seconds[name]))


def families(rounds: int) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for family in FAMILIES:
            compare(family, Path(scratch, family), rounds)


def size_of(state: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor))


@torch.no_grad()
def caches(rounds: int) -> None:
    print("the bytes that one layer holds for a row, after 1,024 and 4,096 tokens")
    kinds = {name: name for name in ("multi-head", "latent", "gated-deltanet", "short-conv")}
    for name, attention in (kinds | {"a window of 256": {"window": 256}}).items():
        spec = transformer(layers=1, attention=attention) | {"model": {"context": 4096}}
        model = lmloom.build(spec).eval()
        states = (model.advance(torch.zeros(1, size).long())[1] for size in (1024, 4096))
        print(f"  {name}: {' and '.join(f'{size_of(state):,}' for state in states)}")


SECTIONS = {section.__name__: section for section in (experts, deltanet, families, caches)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS, action="append", help="run just this section")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(harness.machine())
    for name in options.only or SECTIONS:
        SECTIONS[name](options.rounds)


if __name__ == "__main__":
    main()
