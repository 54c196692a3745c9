"""Idioms without weights. Each turns `y`, [..., width], into a tensor of the same shape.

A view stays a view, so whichever idiom comes next gets its strides.
"""

VIEWS = {
    "chunk": "y = torch.cat([y.sin(), y], -1).chunk(2, -1)[1]",
    "split": "y = torch.cat([y[..., :3], y, y.cos()], -1).split([3, width, width], -1)[1]",
    "unbind": "y = torch.stack([y.tanh(), y], -1).unbind(-1)[1]",
    "steps": "y = y.repeat_interleave(2, -1)[..., 1::2]",
    "transposed": "y = y.transpose(0, -1).contiguous().transpose(0, -1)",
    "permuted": "y = y.transpose(0, -2).contiguous().transpose(0, -2)",
    "shuffled": "y = y.unflatten(-1, (2, -1)).transpose(-1, -2).reshape(y.shape)",
    "expand": "y = y + y.mean(-1, keepdim=True).expand_as(y)",
    "narrow": "y = F.pad(y, (1, 2)).narrow(-1, 2, width)",
    "unfold": "y = F.pad(y, (1, 1)).unfold(-1, 3, 1)[..., 0] + y",
    "as_strided": """
        padded = F.pad(y, (0, 1)).contiguous()
        y = padded.as_strided(y.shape, padded.stride(), 1)
    """,
    "diagonal": """
        y = torch.diag_embed(y.unflatten(-1, (-1, 4))).diagonal(0, -2, -1).flatten(-2)
    """,
    "complex": """
        pairs = torch.view_as_complex(y.unflatten(-1, (-1, 2)).clone().contiguous())
        y = torch.view_as_real(pairs * (0.6 + 0.8j)).flatten(-2)
    """,
    "conjugate": "y = torch.complex(y, y.flip(-1)).conj().imag + y",
    "negative_view": "y = torch.complex(y.cos(), y).conj().imag * 1.5",
}

ARITHMETIC = {
    "layer_norm": "y = F.layer_norm(y, (width,))",
    "rms_norm": "y = F.rms_norm(y, [width], eps=1e-3)",
    "group_norm": "y = F.group_norm(y.reshape(-1, width), 2).view(y.shape)",
    "gelu": 'y = F.gelu(y, approximate="tanh") + F.gelu(y.flip(-1))',
    "activations": "y = F.silu(y) + torch.sigmoid(y) - y.tanh() * F.relu(y)",
    "alpha": "y = torch.add(y, y.flip(-1), alpha=0.5).sub(y.tanh(), alpha=2)",
    "value": "y = torch.addcmul(y, y.sin(), y.cos(), value=-2)",
    "keywords": "y = torch.mul(input=y, other=y.sigmoid()) + torch.tanh(input=y)",
    "rounding_mode": """
        y = y + 0.1 * torch.div(y.detach(), 0.7, rounding_mode="floor")
    """,
    "reflected": "y = 1 - 2 * (0.5 - y).sigmoid() + y * True",
    "zero_dimensions": "y = y * y.new_full((), 0.5) + y.new_ones(1)",
    "from_python": "y = y * torch.tensor([0.5, 1.5] * (width // 2))",
    "roll": "y = y.roll(1, -1) + torch.roll(y, shifts=-3, dims=-1) * 0.5",
    "clone": "y = y.clone() + y.clone(memory_format=torch.contiguous_format).sin()",
    "where": "y = torch.where(y > 0, y, y.clamp(max=0).expm1())",
    "masked": "y = y * (y > 0) + 0.1 * y.masked_fill(y > 0, 0)",
    "infinities": """
        y = y + y.masked_fill(y < y.mean(-1, keepdim=True), -math.inf).sigmoid()
    """,
    "cumsum": "y = y + y.softmax(-1).cumsum(-1)",
    "sorted": "y = y + 0.5 * y.sort(-1).values",
    "fourier": "y = torch.fft.irfft(torch.fft.rfft(y) * 0.5j, width) + y",
    "attention": """
        slots = y.reshape(-1, 1, 4, width // 4)
        mask = torch.ones(4, 4, dtype=torch.bool).tril()
        y = y + F.scaled_dot_product_attention(slots, slots, slots, mask).reshape(y.shape)
    """,
    "seeded": """
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            y = y * (0.5 + torch.rand(width))
    """,
    "double": "y = y.double().sin().float() + y",
    "half": "y = y + 0.1 * y.to(torch.bfloat16).tanh().to(y.dtype)",
    "integers": "y = y + 0.1 * (2 * y).long()",
    "bits": "y = y + 0.2 * (y.detach().contiguous().view(torch.int32) < 0)",
    "autocast": """
        with torch.autocast("cpu", torch.bfloat16):
            y = y + 0.1 * F.linear(y.tanh(), torch.eye(width).flip(0))
    """,
}

IN_PLACE = {
    "updated": "y = y.clone().mul_(0.5).add_(y.sin(), alpha=2)",
    "augmented": """
        y = y * 0.5
        y += 0.25
        y[..., ::2] *= -2
    """,
    "relu_": "y = F.relu(y + 0.5, inplace=True) - F.silu(y * 0.5, inplace=True)",
    "input_changed": "y = y.add_(0.25) if y.is_contiguous() else y",
    "through_a_view": """
        y = y * 1.0
        y.narrow(-1, 0, 4).neg_()
    """,
    "assigned": """
        halves = torch.empty_like(y)
        halves[..., : width // 2] = y[..., width // 2 :]
        halves[..., width // 2 :].copy_(y[..., : width // 2])
        y = halves
    """,
    "accumulated": """
        total = y.new_zeros(y.shape)
        for shift in (1, 2):
            total += y.roll(shift, -1) * 0.7
        y = total
    """,
    "out": """
        scale = torch.empty(y.shape)
        torch.sigmoid(y.detach(), out=scale)
        y = y * torch.add(scale, 0.5, out=scale)
    """,
    "out_resized": "y = y + torch.mul(y.detach(), 0.5, out=y.new_empty(0))",
    "unsqueeze_": "y = (y * 0.9).unsqueeze_(0).sin().squeeze(0)",
    "data_assigned": """
        y = y / 0.5
        y.data = y.data.round()
        y = y * 0.5
    """,
    "data_changed": """
        y = y * 1.5
        y.data.clamp_(-1, 1)
    """,
    "straight_through": "y = y + ((2 * y).round() / 2 - y).detach()",
    "foreach": """
        scales = [y.detach().sin(), y.detach().cos()]
        torch._foreach_mul_(scales, 0.5)
        y = y + scales[0] - scales[1]
    """,
}

ON_DATA = {
    "top_k": """
        values, places = y.topk(width // 2, -1)
        y = torch.zeros_like(y).scatter(-1, places, values)
    """,
    "nonzero": """
        flat = y.reshape(-1, width)
        chosen = (flat[:, 0] > 0).nonzero()[:, 0]
        y = flat.index_add(0, chosen, flat[chosen].sin()).view(y.shape)
    """,
    "mask_assigned": """
        y = y * 1.0
        y[y < 0] = -0.1
    """,
    "mask_updated": """
        y = y * 1.0
        y[y[..., 0] > 0] *= 0.5
    """,
    "guarded": """
        if not torch.isfinite(y).all():
            y = y.nan_to_num()
    """,
    "numpy": "y = y + torch.from_numpy(np.sin(y.detach().numpy()))",
    "lists": "y = y + y.new_tensor(y[..., :1].tolist()).tanh()",
}

GRADIENTS = {
    "vmap": """
        gated = torch.func.vmap(lambda row: row * row.softmax(0) * 4)
        y = gated(y.reshape(-1, width)).reshape(y.shape)
    """,
    "func_grad": "y = y + torch.func.grad(lambda z: z.sin().sum())(y)",
    "jvp": "y = torch.func.jvp(torch.tanh, (y.contiguous(),), (y.cos().contiguous(),))[1] + y",
    "inner_gradient": """
        with torch.enable_grad():
            inner = y.detach().requires_grad_()
            (slope,) = torch.autograd.grad(inner.logsumexp(-1).sum(), inner)
        y = y - 4 * slope
    """,
    "without_gradient": """
        with torch.no_grad():
            size = y.abs().amax(-1, keepdim=True) + 0.5
        y = 2 * y / size
    """,
    "inner_backward": """
        with torch.enable_grad():
            shift = torch.zeros(y.shape, requires_grad=True)
            (y.detach() + shift).cos().sum().backward()
        y = y - 0.5 * shift.grad
    """,
    "inference_mode": """
        with torch.inference_mode():
            shift = y.sin()
        y = y + shift.clone()
    """,
    "tensor_hook": """
        y = y * 1.0
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * 0.5)
    """,
    "checkpointed": """
        if y.requires_grad:
            y = torch.utils.checkpoint.checkpoint(torch.sin, y, use_reentrant=False)
        else:
            y = y.sin()
    """,
}

IMPURE_IN_TRAINING = {
    "dropout": "y = F.dropout(y, 0.2, self.training)",
    "noise": "y = y + 0.3 * torch.randn_like(y) if self.training else y",
    "python_random": "y = y.sin() if self.training and random.random() < 0.5 else y",
    "numpy_random": "y = y * np.random.uniform(0.5, 1.5) if self.training else y",
    "layer_drop": "y = y * 0.5 if self.training and torch.rand(()) < 0.5 else y",
    "reported": 'lmloom.report("size", y.square().mean().sqrt(), weight=0.5)',
    "reported_number": 'lmloom.report("largest", y.max().item())',
}

IMPURE_ALWAYS = {
    "sampled": "y = y * torch.empty(y.shape).uniform_(0.5, 1.5)",
    "gumbel": "y = y + F.gumbel_softmax(y, dim=-1)",
    "python_sampled": "y = y * random.choice([0.5, 1.0, 1.0, 1.0])",
    "branch": "y = y.sin() if y.mean() > 0.013 else y * 0.5",
    "item": "y = y / (0.5 + y.abs().max().item() / 4)",
    "float": "y = y * math.cos(float(y.detach().flatten()[0]))",
    "equal": "y = y * 0.5 if torch.equal(y[..., 0] > 0, y[..., 1] > 0) else y",
    "unique": "y = y * (1 + 0.2 * len(y.argmax(-1).unique()))",
}

WITH_LAYOUT = {
    "memo_first": 'y = 0.5 * (y + layout.memo.setdefault("first", y.sin()))',
    "memo_previous": """
        previous = layout.memo.get("previous", y)
        layout.memo["previous"] = y
        y = y * previous.sigmoid() * 2
    """,
    "memo_list": """
        layout.memo.setdefault("all", []).append(y)
        y = torch.stack(layout.memo["all"]).mean(0).sin() + 0.5 * y
    """,
    "memo_in_place": """
        total = layout.memo.setdefault("total", torch.zeros(y.shape))
        total += y.detach()
        y = y * total.sigmoid() * 2
    """,
    "ids": "y = y + layout.ids.sin().view(*y.shape[:2], *[1] * (y.ndim - 2))",
    "memo_count": """
        layout.memo["depth"] = layout.memo.get("depth", 0) + 1
        y = y / layout.memo["depth"] ** 0.5
    """,
}

LINES = (
    VIEWS
    | ARITHMETIC
    | IN_PLACE
    | ON_DATA
    | GRADIENTS
    | IMPURE_IN_TRAINING
    | IMPURE_ALWAYS
    | WITH_LAYOUT
)
