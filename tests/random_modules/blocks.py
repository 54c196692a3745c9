"""Idioms with weights or a memory. Each is built from a width, and keeps the shape [..., width]."""

import collections
import copy
import math
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

# Weights, and the ways to use them


class Plain(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, y):
        return self.linear(y) * 1.5


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.gate = nn.Linear(width, 2 * width), nn.Linear(width, width, bias=False)

    def forward(self, y):
        u, v = self.up(y).chunk(2, -1)
        return 4 * u * self.gate(v).sigmoid()


class ByKeyword(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, y):
        return self.linear(input=y) + F.linear(y, weight=self.linear.weight, bias=None)


class ReadDirectly(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, width + 3)

    def forward(self, y):
        return F.linear(self.up(y).tanh(), self.up.weight.T) + y @ self.up.weight[3:]


class Sliced(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fused = nn.Linear(width, 2 * width)

    def forward(self, y):
        weights, biases = self.fused.weight.chunk(2), self.fused.bias.chunk(2)
        u, v = (F.linear(y, weight, bias) for weight, bias in zip(weights, biases, strict=True))
        return 4 * u * v.sigmoid()


class Inspected(nn.Module):
    """It asks what its layers are."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Tanh()

    def forward(self, y):
        for layer in self.children():
            y = 2 * layer(y) if isinstance(layer, nn.Linear) else layer(y)
        return y.to(self.first.weight.dtype)[..., : self.first.out_features]


class Precise(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width, dtype=torch.float64)

    def forward(self, y):
        return self.linear(y.double()).to(y.dtype) * 1.5


class Shared(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = self.second = nn.Linear(width, width)

    def forward(self, y):
        return y + self.second(self.first(y).tanh())


class Tied(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight

    def forward(self, y):
        return y + self.second(self.first(y).tanh())


class Listed(nn.Module):
    """It calls its layers through a plain list."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.steps = [self.linear, torch.tanh]

    def forward(self, y):
        for step in self.steps:
            y = step(y)
        return 2 * y


class Sequence(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(width, 5), nn.ReLU(inplace=True), nn.Linear(5, width))

    def forward(self, y):
        return y + super().forward(y)


class Cosine(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width, bias=False)

    def forward(self, y):
        return F.linear(y, F.normalize(self.weight, dim=1))


class Scaled(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.gain = nn.Parameter(torch.rand(width) + 1)

    def forward(self, y):
        return super().forward(y) * self.gain


class Started(nn.Linear):
    """A subclass that changes only how its weights begin."""

    def __init__(self, width):
        super().__init__(width, width)

    def reset_parameters(self):
        nn.init.normal_(self.weight, std=self.in_features**-0.5)
        nn.init.ones_(self.bias)


class Patched(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = linear = nn.Linear(width, width)
        linear.forward = lambda y: F.linear(y, linear.weight, linear.bias).tanh() * 2

    def forward(self, y):
        return self.linear(y)


class WeightNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.utils.parametrizations.weight_norm(nn.Linear(width, width))

    def forward(self, y):
        return self.linear(y) * 1.5


class Pruned(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        torch.nn.utils.prune.custom_from_mask(
            self.linear, "weight", torch.ones(width, width).tril()
        )

    def forward(self, y):
        return y + self.linear(y)


class Symmetric(nn.Module):
    def forward(self, matrix):
        return matrix + matrix.T


class Parametrized(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        nn.utils.parametrize.register_parametrization(self.linear, "weight", Symmetric())

    def forward(self, y):
        return self.linear(y)


class Clipped(nn.Module):
    """It keeps its weights within bounds, as a Wasserstein critic does."""

    def __init__(self, width):
        super().__init__()
        self.linear, self.bound = nn.Linear(width, width), 0.5 / math.sqrt(width)

    def forward(self, y):
        self.linear.weight.data.clamp_(-self.bound, self.bound)
        return self.linear(y) * 2


class CastToWeight(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, y):
        return self.linear(y.to(next(self.parameters()).dtype)).to(y.dtype) * 1.5


class Functional(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, y):
        doubled = {name: 2 * weight for name, weight in self.linear.named_parameters()}
        return torch.func.functional_call(self.linear, doubled, (y,))


class FastWeights(nn.Module):
    """Each position takes a step of gradient descent, as in test-time training."""

    def __init__(self, width):
        super().__init__()
        self.start = nn.Parameter(torch.randn(width))

    def forward(self, y):
        def loss(weights, row):
            return (weights * row).sin().sum()

        flat = y.reshape(-1, y.shape[-1])
        slopes = torch.func.vmap(torch.func.grad(loss), (None, 0))(self.start, flat)
        return (flat * (self.start - 0.1 * slopes).tanh()).view(y.shape)


class Energy(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, 4)

    def forward(self, y):
        with torch.enable_grad():
            inner = y if y.requires_grad else y.detach().requires_grad_()
            energy = self.linear(inner).sin().sum()
            (slope,) = torch.autograd.grad(energy, inner, create_graph=self.training)
        return y - slope


class Einsum(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Parameter(torch.randn(width // 4, 4, 4) / 2)

    def forward(self, y):
        return torch.einsum("...hi,hij->...hj", y.unflatten(-1, (-1, 4)), self.blocks).flatten(-2)


class Convolution(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convolution = nn.Conv1d(4, 4, 3, padding=1, groups=2)

    def forward(self, y):
        return y + self.convolution(y.reshape(-1, 4, y.shape[-1] // 4)).reshape(y.shape)


class Bilinear(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.form = nn.Bilinear(3, 2, width)

    def forward(self, y):
        return y + self.form(y[..., :3].tanh(), y[..., 3:5])


class TorchsAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width // 4, 2, batch_first=True)

    def forward(self, y):
        slots = y.reshape(-1, 4, y.shape[-1] // 4)
        return y + self.attention(slots, slots, slots, need_weights=False)[0].reshape(y.shape)


class Solved(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.skew = nn.Parameter(torch.randn(4, 4))

    def forward(self, y):
        skew, one = self.skew - self.skew.T, torch.eye(4)
        return (y.unflatten(-1, (-1, 4)) @ torch.linalg.solve(one + skew, one - skew)).flatten(-2)


class SparseProduct(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, y):
        matrix = torch.eye(y.shape[-1]).roll(1, 0).to_sparse()
        return torch.sparse.mm(matrix, y.reshape(-1, y.shape[-1]).T).T.reshape(y.shape) * self.gain


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 3)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, y):
        flat = y.reshape(-1, y.shape[-1])
        shares, chosen = self.router(flat).softmax(-1).topk(2)
        outputs = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            outputs.index_add_(0, rows, expert(flat[rows]) * shares[rows, ranks, None])
        return y + outputs.view(y.shape)


class Codebook(nn.Module):
    """A sparse table, whose weights are also read whole."""

    def __init__(self, width):
        super().__init__()
        self.codes = nn.Embedding(7, width, sparse=True)

    def forward(self, y):
        scores = F.linear(y, self.codes.weight) / math.sqrt(y.shape[-1])
        return y * scores[..., :1].sigmoid() + self.codes(scores.argmax(-1))


class Lookup(nn.Embedding):
    def __init__(self, width):
        super().__init__(5, width, padding_idx=0, sparse=True)

    def forward(self, y):
        return y + super().forward(y[..., :5].argmax(-1)) * 0.5


class Bag(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.values = nn.EmbeddingBag(8, width, mode="sum")

    def forward(self, y):
        shares, slots = y.reshape(-1, y.shape[-1])[:, :8].softmax(-1).topk(2)
        return y + self.values(slots, per_sample_weights=shares).view(y.shape)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, gain):
        ctx.save_for_backward(y, gain)
        return y.tanh() * gain

    @staticmethod
    def backward(ctx, gradient):
        y, gain = ctx.saved_tensors
        return -gradient * gain, (gradient * y.tanh()).reshape(-1, len(gain)).sum(0)


class OwnGradient(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 1)

    def forward(self, y):
        return Reversal.apply(y, self.gain)


class Scripted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = torch.jit.script(nn.Sequential(nn.Linear(width, width), nn.Tanh()))

    def forward(self, y):
        return 2 * self.inner(y)


class OwnOperator(nn.Module):
    """It stands for a kernel that torch cannot see into."""

    def __init__(self, width):
        super().__init__()
        if not hasattr(torch.ops.random_parts, "mirror"):

            @torch.library.custom_op("random_parts::mirror", mutates_args=())
            def mirror(y: torch.Tensor) -> torch.Tensor:
                return torch.from_numpy(y.detach().numpy()[..., ::-1].copy())

            mirror.register_fake(lambda y: y.new_empty(y.shape))
            mirror.register_autograd(lambda ctx, gradient: gradient.flip(-1))

    def forward(self, y):
        return y + 0.5 * torch.ops.random_parts.mirror(y)


class HookedBackward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.linear.register_full_backward_pre_hook(lambda module, outputs: (-2 * outputs[0],))

    def forward(self, y):
        return y + self.linear(y)


class Hooked(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.linear.register_forward_hook(lambda module, inputs, outputs: 2 * outputs.tanh())

    def forward(self, y):
        return self.linear(y)


class HookedBefore(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.linear.register_forward_pre_hook(lambda module, inputs: (2 * inputs[0].flip(-1),))

    def forward(self, y):
        return self.linear(y)


class HookedWeight(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        self.gain.register_hook(lambda gradient: gradient * 3)

    def forward(self, y):
        return y * self.gain


class Cached(nn.Module):
    """It makes a table when it first needs one."""

    def __init__(self, width):
        super().__init__()
        self.table = None

    def forward(self, y):
        if self.table is None:
            self.table = torch.linspace(0.5, 1.5, y.shape[-1])
        return y * self.table


class CachedByShape(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.masks = {}

    def forward(self, y):
        if y.shape not in self.masks:
            self.masks[y.shape] = torch.arange(y.shape[-1]).cos().expand(y.shape).clone()
        return y + self.masks[y.shape]


class CachedWeight(nn.Module):
    """In evaluation it keeps what it has made of its weight."""

    def __init__(self, width):
        super().__init__()
        self.linear, self.cache = nn.Linear(width, width, bias=False), None

    def forward(self, y):
        if self.training or self.cache is None:
            self.cache = F.normalize(self.linear.weight)
        return F.linear(y, self.cache)


class Scratch(nn.Module):
    """It writes into one tensor in every pass."""

    def __init__(self, width):
        super().__init__()
        self.scratch = torch.empty(0)

    def forward(self, y):
        if self.scratch.shape != y.shape:
            self.scratch = torch.empty(y.shape)
        return y + self.scratch.copy_(y.detach()).sin_()


class Stashed(nn.Module):
    """One method leaves a tensor for another."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def look(self, y):
        self.gate = self.linear(y).sigmoid()

    def forward(self, y):
        self.look(y)
        return 2 * y * self.gate


PURE = [
    Plain, Gated, ByKeyword, ReadDirectly, Shared, Tied, Listed, Sequence, Cosine, Scaled, Started,
    Patched, WeightNorm, Pruned, Parametrized, Clipped, CastToWeight, Functional, FastWeights,
    Energy, Einsum, Convolution, Bilinear, TorchsAttention, Solved, SparseProduct, Experts,
    Codebook, Lookup, Bag, OwnGradient, Hooked, HookedBefore, HookedWeight, Cached, CachedByShape,
    Scratch, Stashed, Sliced, Inspected, Precise, Scripted, OwnOperator, HookedBackward,
    CachedWeight,
]  # fmt: skip

# What a pass in training leaves behind, or draws


class Balanced(nn.Module):
    """A bias that evens out the load, as in balancing experts without a loss."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("bias", torch.zeros(width))

    def forward(self, y):
        gates = (y + self.bias).sigmoid()
        if self.training:
            self.bias -= (gates.detach().flatten(0, -2).mean(0) - 0.3).tanh()
        return 2 * y * gates


class RunningMean(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, y):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * y.detach().flatten(0, -2).mean(0)
        return (y - self.mean).tanh() * 2


class BatchNorm(nn.BatchNorm1d):
    def forward(self, y):
        return super().forward(y.reshape(-1, y.shape[-1])).view(y.shape)


class SpectralNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(width, width))

    def forward(self, y):
        return self.linear(y) * 2


class OlderSpectralNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.utils.spectral_norm(nn.Linear(width, width))

    def forward(self, y):
        return self.linear(y).tanh()


class WarmedUp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.steps = 0

    def forward(self, y):
        self.steps += self.training
        return y + y.sin() * min(self.steps / 4, 1)


class SetByData(nn.Module):
    """Its first batch sets its weights, as in ActNorm."""

    def __init__(self, width):
        super().__init__()
        self.shift, self.ready = nn.Parameter(torch.zeros(width)), False

    def forward(self, y):
        if self.training and not self.ready:
            self.shift.data.copy_(-y.detach().flatten(0, -2).mean(0))
            self.ready = True
        return (y + self.shift).tanh() * 2


class Teacher(nn.Module):
    """Frozen weights follow the trained ones."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        self.average = nn.Parameter(torch.zeros(width), requires_grad=False)

    def forward(self, y):
        if self.training:
            self.average.data.lerp_(self.gain.data, 0.5)
        return (y * self.gain + self.average).tanh() * 2


class CopiedTeacher(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.student = nn.Linear(width, width)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, y):
        with torch.no_grad():
            target = self.teacher(y)
            pairs = zip(self.teacher.parameters(), self.student.parameters(), strict=True)
            for own, theirs in pairs if self.training else ():
                own.lerp_(theirs, 0.5)
        return self.student(y) + target


class SwitchedOn(nn.Module):
    """Its first steps show nothing of what it does later."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, y):
        self.steps += self.training
        if self.steps > 3:
            y = y + torch.func.grad(lambda z: z.sin().sum())(y) * random.random()
        return y


class OwnDropout(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.generator = torch.Generator().manual_seed(width)

    def forward(self, y):
        return y * (torch.rand(y.shape, generator=self.generator) > 0.2) if self.training else y


class OwnRandom(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.python, self.numpy = random.Random(width), np.random.default_rng(width)

    def forward(self, y):
        return y * (self.python.random() + self.numpy.random()) if self.training else y


IMPURE_IN_TRAINING = [
    Balanced, RunningMean, BatchNorm, SpectralNorm, OlderSpectralNorm, WarmedUp, SetByData, Teacher,
    CopiedTeacher, SwitchedOn, OwnDropout, OwnRandom,
]  # fmt: skip

# What any pass leaves behind, or draws


class Adapting(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, y):
        self.mean.lerp_(y.detach().flatten(0, -2).mean(0), 0.3)
        return (y - self.mean).tanh() * 2


class Observer(nn.Module):
    """It keeps the largest value so far, which few passes change."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("peak", torch.ones(()))

    def forward(self, y):
        self.peak.data = torch.maximum(self.peak, y.detach().abs().amax())
        return 3 * y / self.peak.clone()


class Reassigned(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("phase", torch.zeros(()))

    def forward(self, y):
        self.phase = self.phase + 0.7
        return y * (1 + 0.5 * self.phase.sin())


class Alternating(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.calls = 0

    def forward(self, y):
        self.calls += 1
        return y * (1.5 if self.calls % 3 else 0.5)


class Late(nn.Module):
    """It switches on after some calls, which it counts in an object of its own."""

    def __init__(self, width):
        super().__init__()
        self.statistics = types.SimpleNamespace(calls=0)

    def forward(self, y):
        self.statistics.calls += 1
        return y + y.sin() if self.statistics.calls % 16 > 2 else y


class Remembering(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.means = collections.deque(maxlen=3)

    def forward(self, y):
        self.means.append(y.detach().flatten(0, -2).mean(0))
        return (y + self.means[0]).tanh() * 2


class OwnNoise(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.generator = torch.Generator().manual_seed(width)

    def forward(self, y):
        return y * (0.5 + torch.rand(y.shape[-1], generator=self.generator))


class Renormed(nn.Module):
    """torch shortens the rows of the table as they are read."""

    def __init__(self, width):
        super().__init__()
        self.table = nn.Embedding(5, width, max_norm=1.0)

    def forward(self, y):
        return y + 2 * self.table(y[..., :5].argmax(-1))


IMPURE_ALWAYS = [Adapting, Observer, Reassigned, Alternating, Late, Remembering, OwnNoise, Renormed]

BLOCKS = {block.__name__: block for block in (*PURE, *IMPURE_IN_TRAINING, *IMPURE_ALWAYS)}

# Mixers of positions. Each maps `y`, [batch, time, width], and a state to the same.


class TokenShift(nn.Module):
    """Its state is a view of its input."""

    def __init__(self, width):
        super().__init__()
        self.share = nn.Parameter(torch.rand(width))

    def forward(self, y, layout, state):
        before = torch.zeros_like(y[:, :1]) if state is None else state
        return y.lerp(torch.cat([before, y[:, :-1]], 1), self.share), y[:, -1:]


class ShortConvolution(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.convolution = nn.Conv1d(width, width, 3, groups=width)

    def forward(self, y, layout, state):
        y = y.transpose(1, 2)
        window = F.pad(y, (2, 0)) if state is None else torch.cat([state, y], -1)
        return (y + self.convolution(window)).transpose(1, 2), window[..., -2:]


class Averaging(nn.Module):
    """Its state is a dict, which it changes in place where it may."""

    def __init__(self, width):
        super().__init__()

    def forward(self, y, layout, state):
        state = state or {"sum": torch.zeros_like(y[:, :1]), "count": y.new_zeros(len(y), 1, 1)}
        sums = state["sum"] + y.cumsum(1)
        counts = state["count"] + torch.arange(1, y.shape[1] + 1)[:, None]
        if not layout.capacity:
            return y + sums / counts, {"sum": sums[:, -1:], "count": counts[:, -1:]}
        state["sum"].copy_(sums[:, -1:])
        state["count"] += y.shape[1]
        return y + sums / counts, state


class Swapping(nn.Module):
    """Each half of its state is handed on as the other."""

    def __init__(self, width):
        super().__init__()

    def forward(self, y, layout, state):
        older, newer = state or (torch.zeros_like(y[:, 0]), torch.zeros_like(y[:, 0]))
        outputs = []
        for row in y.unbind(1):
            outputs.append(row + 0.5 * older)
            older, newer = newer, row
        return torch.stack(outputs, 1), (older, newer)


class Recurrent(nn.GRU):
    def __init__(self, width):
        super().__init__(width, width, batch_first=True)

    def forward(self, y, layout, state):
        outputs, last = super().forward(y, None if state is None else state[None].contiguous())
        return y + outputs, last[0]


MIXERS = [TokenShift, ShortConvolution, Averaging, Swapping, Recurrent]
