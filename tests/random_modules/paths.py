"""Each fast path beside a plain twin.

A path returns whether the fast way was really taken. It raises `Different` if the two differ,
and `LmloomError` if lmloom refuses. `draw` picks the weights.
"""

import collections
import contextlib
import functools
import random
import tempfile
from unittest import mock

import attrs
import numpy as np
import torch
from torch import nn

import lmloom
from lmloom_lora.adapter import LoRA
from support import rounded, sentences, without_kernels

PROMPTS = ["the", "", "a dog barks", "the", "an owl", "b"]
STEPS, RATE, WINDOW, TRAINING_WIDTH = 5, 0.05, 12, 16


class Different(Exception):
    """The fast path gave other numbers than its twin."""


class Unsound(Exception):
    """Plain PyTorch fails on this module too, as when it overwrites what a gradient needs."""


@contextlib.contextmanager
def plainly():
    """No kernels are used in the block."""
    try:
        with without_kernels():
            yield
    except RuntimeError as error:
        raise Unsound(str(error)) from error


@contextlib.contextmanager
def counting(owner, name):
    """Gives a function that returns the number of calls since it was last asked."""
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    def take():
        count = len(calls)
        calls.clear()
        return count

    with mock.patch.object(owner, name, counted):
        yield take


def seed_everything():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def assert_close(found, wanted, what, tolerance=2e-3):
    if found.shape != wanted.shape:
        raise Different(f"{what}: the shape is {found.shape} for {wanted.shape}")
    if not (gap := (found - wanted).abs().max().item()) <= tolerance:
        raise Different(f"{what}: off by {gap:.3g}")


def built(recipe, draw, *, width=None, zeros=False, **parts):
    spec = recipe.spec(width or recipe.width, zeros=zeros)
    torch.manual_seed(draw)
    return lmloom.build(spec | {"seed": draw} | parts).eval()


@torch.no_grad()
def one_pass(model, ids):
    seed_everything()
    return model.log_probs(model.advance(torch.tensor(ids))[0])


# Generation


def search(model, shape, steps=24):
    """The distributions of a search, their contexts, and whether a step ran none of the model.

    With the shape "changing", rows fork, end and join.
    """
    seed_everything()
    prompts = [[*each.encode()] for each in PROMPTS[: {"one": 1, "batch": 3}.get(shape)]]
    frontier = lmloom.Frontier(model, prompts, 11, rows=4)
    pick, children = random.Random(0).choice, [1] * 10 + [0, 2] * (shape == "changing")
    found, contexts, replayed = [], [], False
    with counting(lmloom.Model, "advance") as passes:
        while (live := frontier.live) and len(found) < steps:
            found.append(frontier.log_probs())
            replayed |= len(found) > 1 and not passes()
            contexts += [(model.tokenizer.bos, *row.prompt_ids, *row.ids) for row in live]
            parents = [row for row in range(len(live)) for _ in range(pick(children))][:4]
            frontier.advance(frontier.extend(parents, [pick(range(97, 123)) for _ in parents]))
    return torch.cat(found), contexts, replayed


def assert_generates_plainly(recipe, model, twin, shape, steps=24):
    """The twin reads each text whole. If its passes have effects, it takes plain steps instead."""
    if recipe.is_a_function:
        with plainly():
            one_pass(twin, [[0]])  # If this fails, the fault is the part's.
        found, contexts, replayed = search(model, shape, steps)
        with plainly():
            wanted = whole_passes(twin, contexts)
    else:
        with plainly():
            wanted, _, _ = search(twin, shape, steps)
        found, _, replayed = search(model, shape, steps)
    assert_close(found, wanted, f"log-probabilities ({shape})")
    return replayed


def whole_passes(model, contexts):
    """The distribution after each context, from one pass over the texts that begin with them."""
    texts = sorted({*contexts} - {context[:-1] for context in contexts})
    longest = max(map(len, texts))
    log_probs = one_pass(model, [[*text, *[0] * (longest - len(text))] for text in texts])
    rows = {text[:end]: row for row, text in enumerate(texts) for end in range(longest + 1)}
    return torch.stack([log_probs[rows[context], len(context) - 1] for context in contexts])


def replay(recipe, draw):
    shape = ("one", "batch", "changing")[recipe.seed % 3]
    return assert_generates_plainly(recipe, built(recipe, draw), built(recipe, draw), shape)


def narrow(recipe, draw):
    """The twin has the same rounded weights in float32. With "auto" they are rounded first."""
    choices = ("bfloat16", "int8", "auto", "auto")[: 4 if recipe.width > 100 else 2]
    weights, twin = random.Random(recipe.seed).choice(choices), built(recipe, draw)
    for parameter in twin.parameters() if weights == "auto" else ():
        parameter.data.copy_(rounded(parameter.data, weights))
    with tempfile.TemporaryDirectory() as folder:
        twin.save(folder)
        model = lmloom.load(folder, device="cpu", weights=weights)
        narrowed = [name for name, p in model.named_parameters() if p.itemsize < 4]
        for parameter in map(twin.get_parameter, narrowed):
            parameter.data.copy_(rounded(parameter.data, weights))
        assert_generates_plainly(recipe, model, twin, "batch", steps=6)
    return bool(narrowed)


def lora(recipe, draw):
    """An adapter that is new changes nothing, and one that is merged gives what it gave before."""
    ids, adapter = [[*b"the dog barks"], [*b"an owl hoots."]], (LoRA(rank=2),)
    with plainly():
        base = one_pass(built(recipe, draw), ids)
    fresh, adapted = (built(recipe, draw, adapter=adapter) for _ in range(2))
    assert_close(one_pass(fresh, ids), base, "log-probabilities with a new adapter")
    generator = torch.Generator().manual_seed(draw)
    for name, parameter in adapted.named_parameters():
        if name.endswith("lora_b"):
            parameter.data.normal_(std=0.05, generator=generator)
    with tempfile.TemporaryDirectory() as folder:
        adapted.save(folder)
        merged = lmloom.build({"model": {"from": folder}, "adapter": []}).eval()
    wanted = one_pass(adapted, ids)
    assert_close(one_pass(merged, ids), wanted, "merged log-probabilities")
    return not torch.allclose(wanted, base, atol=0.01)


# Training


@attrs.frozen
class Descent(lmloom.Optimizer):
    takes_sparse: bool = False
    scheduled = False

    def build(self, weights):
        return torch.optim.SGD([weight.parameter for weight in weights], RATE)


class Watching(lmloom.Callback):
    """Notes each step's gradients, and what `count` says of that step."""

    def __init__(self, count):
        self.count, self.gradients, self.counts, self.sparse = count, [], [], False

    def on_start(self, progress):
        seed_everything()

    def on_gradients(self, progress):
        self.gradients.append(gradients_of(progress.model))
        self.counts.append(self.count())
        self.sparse |= any(
            p.grad is not None and p.grad.is_sparse for p in progress.model.parameters()
        )


def gradients_of(model):
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone()
        for name, p in model.named_parameters()
    }


def training_spec(spec, draw, *, sparse=False, **options):
    train = {"steps": STEPS, "batch_size": 3, "window": WINDOW, "clip": 0, "device": "cpu"}
    return spec | {
        "seed": draw,
        "data": {"type": "text", "train": {"text": sentences(50)}, "validation": 0},
        "optimizer": Descent(sparse),
        "train": train | {"eval_every": STEPS} | options,
    }


@functools.cache
def batches(draw):
    """The batches that a run with this seed trains on, whatever its model."""
    seen, encode = [], lmloom.Model.encode

    def noting(model, batch, **options):
        seen.append(batch)
        return encode(model, batch, **options)

    small = {"tokenizer": "byte", "model": {"context": 32}, "encoder": {"width": 4, "layers": 1}}
    with mock.patch.object(lmloom.Model, "encode", noting):
        lmloom.train(training_spec(small, draw), progress=False)
    assert len(seen) == STEPS
    return seen


@functools.lru_cache(3)
def plain_loop(recipe, draw):
    """Each step's gradients, the state at the end, and the calls of linear layers in a step."""
    model = built(recipe, draw, width=TRAINING_WIDTH, zeros=recipe.starts_at_zero).train()
    optimizer, steps, gradients = Descent().build(model.weights()), batches(draw), []
    seed_everything()
    with plainly(), counting(nn.Linear, "__call__") as calls:
        for batch in steps:
            optimizer.zero_grad()
            total, terms = model(batch)
            total.backward()  # A part that computes in 16 bits would round a mean otherwise.
            for parameter in (p for p in model.parameters() if p.grad is not None):
                parameter.grad *= 1 / terms
            gradients.append(gradients_of(model))
            optimizer.step()
            linear_calls = calls()
    return gradients, model.state_dict(), linear_calls


def assert_trains_plainly(recipe, draw, count=int, **options):
    wanted, state, _ = plain_loop(recipe, draw)
    count()
    spec = training_spec(recipe.spec(TRAINING_WIDTH, zeros=recipe.starts_at_zero), draw, **options)
    model = lmloom.train(spec | {"callback": [watching := Watching(count)]}, progress=False)
    for step, (found, plain) in enumerate(zip(watching.gradients, wanted, strict=True), 1):
        largest = max(gradient.abs().max().item() for gradient in plain.values())
        for name, gradient in plain.items():
            tolerance = 2e-3 * gradient.abs().max().item() + 1e-4 * largest
            assert_close(found[name], gradient, f"step {step}, gradient of {name}", tolerance)
    for name, tensor in model.state_dict().items():
        assert_close(tensor, state[name], f"{name} after training")
    return model, watching


def counted(recipe, draw):
    """lmloom counts the FLOPs of some steps, and the plain loop of none."""
    model, _ = assert_trains_plainly(recipe, draw)
    return bool(model.summary["flops"])


def recompute(recipe, draw):
    *_, plain_calls = plain_loop(recipe, draw)
    with counting(nn.Linear, "__call__") as calls:
        _, watching = assert_trains_plainly(recipe, draw, calls, recompute=True)
    return watching.counts[-1] > plain_calls


def sparse(recipe, draw):
    return assert_trains_plainly(recipe, draw, sparse=True)[1].sparse


def chunked(recipe, draw):
    plain_loop(recipe, draw)

    def row_chunks(hidden, size):
        return [slice(start, start + 16) for start in range(0, len(hidden), 16)]

    with mock.patch("lmloom._model.network.row_chunks", side_effect=row_chunks) as chunks:
        assert_trains_plainly(recipe, draw)
    return chunks.called


def compiled(recipe, draw, backend):
    """Inductor is told to draw random numbers as torch does."""
    import torch._dynamo
    import torch._inductor.config

    runs = collections.Counter()

    def compiler(graph, inputs):
        function = torch._dynamo.lookup_backend(backend)(graph, inputs)

        def run(*arguments):
            runs["graphs"] += 1
            return function(*arguments)

        return run

    plain_loop(recipe, draw)
    torch._dynamo.reset()
    with (
        mock.patch("torch.compile", functools.partial(torch.compile, backend=compiler)),
        torch._inductor.config.patch(fallback_random=True),
    ):
        _, watching = assert_trains_plainly(
            recipe, draw, lambda: runs.pop("graphs", 0), compile=True
        )
    return any(watching.counts[-2:])


PATHS = {
    "replay": replay,
    "narrow": narrow,
    "lora": lora,
    "counted": counted,
    "recompute": recompute,
    "sparse": sparse,
    "chunked": chunked,
    "aot_eager": functools.partial(compiled, backend="aot_eager"),
    "inductor": functools.partial(compiled, backend="inductor"),
}
