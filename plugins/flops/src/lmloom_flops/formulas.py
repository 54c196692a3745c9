"""What each of torch's operators costs, by the arithmetic that it needs.

A sum of n products is 2n, with or without a bias. Elementwise work is one for each element, or a
few for a compound function. Moving data is free. Decompositions of matrices have the usual leading
terms of the dense algorithms.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lmloom_flops.sparsity import is_pointwise, visible_share


class Call(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any

    def named(self, *names: str) -> Any:
        """The first of these arguments that it was given, or None."""
        positional = (argument.name for argument in self.operator._schema.arguments)
        given = dict(zip(positional, self.args, strict=False)) | dict(self.kwargs)
        return next((given[name] for name in names if name in given), None)


Formula = Callable[[Call], float]


def elements(value: Any) -> int:
    """The elements that this process stores of a tensor or a list. A complex number is four."""
    if not isinstance(value, Tensor):
        return sum(map(elements, value)) if isinstance(value, list | tuple) else 0
    tensor: Any = value
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):  # a DTensor
        tensor = tensor.detach().to_local()
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return int(tensor.numel()) * (4 if tensor.is_complex() else 1)


def _elementwise(cost: float) -> Formula:
    """Charge for each element of an operator's result or, if it reduces, of its first argument."""

    def formula(call: Call) -> float:
        result = call.result[0] if isinstance(call.result, tuple) else call.result
        return cost * max(elements(result), elements(call.args[0]) if call.args else 0)

    return formula


def _for_each(cost: float, *names: str) -> Formula:
    return lambda call: cost * elements(call.named(*names))


def _product(a: Tensor, b: Tensor) -> float:
    """A product in which either side may be sparse, a vector, or in groups."""
    if b.layout != torch.strided:
        return 2 * elements(b) * a.shape[-2]
    groups = len(a) if a.ndim == 3 and b.ndim == 2 else 1
    return 2 * elements(a) * (b.shape[-1] if b.ndim > 1 else 1) / groups


def _linear(call: Call) -> float:
    return 2 * elements(call.args[0]) * len(call.args[1])


def _gradients_wanted(call: Call) -> int:
    """How many of the input and the weight need a gradient. Each costs a forward pass."""
    return sum(call.named("output_mask")[:2])


def _convolution(call: Call, output: Tensor) -> float:
    """A tap that falls on padding is no work."""
    x, weight = call.named("input", "self"), call.named("weight")
    if call.named("transposed"):
        x, output = output, x
    products = len(x) * weight.shape[0] * weight.shape[1]
    steps = [call.named(name) for name in ("stride", "padding", "dilation")]
    for axis in range(2, x.ndim):
        stride, padding, dilation = (step[(axis - 2) % len(step)] for step in steps)
        offsets = (tap * dilation - padding for tap in range(weight.shape[axis]))
        products *= sum(
            len(range(max(start, start % stride), x.shape[axis], stride)[:outputs])
            for start in offsets
            if (outputs := output.shape[axis] + min(start // stride, 0)) > 0
        )
    return 2.0 * int(products)


def attention(q: Tensor, v: Tensor, share: float) -> float:
    """For each pair that is visible: two sums of products, the scaling and the softmax."""
    pairs = math.prod(q.shape[:-1]) * v.shape[-2] * share
    return pairs * (2 * q.shape[-1] + 2 * v.shape[-1] + 1 + _COMPOUND["softmax"])


def _fused_attention(call: Call) -> float:
    q, _, v = call.args[:3]
    mask, causal = call.named("attn_mask", "attn_bias"), bool(call.named("is_causal"))
    return attention(q, v, visible_share(mask, q.shape[-2], v.shape[-2], causal=causal))


def _recurrence(x: Tensor, weights: Sequence[Tensor]) -> float:
    """Each row of a matrix is also summed with the other's and gated, for about three more."""
    matrices = [weight for weight in weights if weight.ndim == 2]
    return math.prod(x.shape[:-1]) * sum(2 * m.numel() + 1.5 * len(m) for m in matrices)


def _trilinear(call: Call) -> float:
    """`F.bilinear`. It is called for each of three gradients, which between them need two."""
    shapes = [list(tensor.shape) for tensor in call.args[:3]]
    for shape, axes in zip(shapes, call.args[3:6], strict=True):
        for axis in sorted(axes):
            shape.insert(axis, 1)
    share = 2 / 3 if torch._C._current_autograd_node() else 1
    return 2.0 * share * int(math.prod(map(max, *shapes)))


def _fft(call: Call) -> float:
    """5 n log2 n for a complex signal, and half of that for a real one."""
    signal = max(call.args[0], call.result, key=Tensor.numel)
    length = math.prod(signal.shape[axis] for axis in call.args[1])
    return (5 if signal.is_complex() else 2.5) * int(signal.numel()) * math.log2(max(length, 1))


def _sort(call: Call) -> float:
    """n log2 n comparisons, and n log2 k to keep the top k."""
    x, axis = call.args[0], call.named("dim")
    kept = call.named("k") or (x.shape[-1 if axis is None else axis] if x.ndim else 1)
    return elements(x) * max(math.log2(max(kept, 1)), 1)


def _dense(cost: Callable[[Call, int, int], float]) -> Formula:
    """`cost(call, m, n)` is that of each matrix in a batch, whose longer side is m."""

    def formula(call: Call) -> float:
        matrices = call.named("A", "self", "input")
        n, m = sorted(matrices.shape[-2:])
        return elements(matrices) / max(m * n, 1) * cost(call, m, n)

    return formula


def _svd(call: Call, m: int, n: int) -> float:
    if call.named("compute_uv") is False:
        return 4 * m * n**2 - 4 * n**3 / 3
    return 14 * m * n**2 + 8 * n**3


def _substitution(call: Call) -> float:
    """Solving with a triangular matrix, for each right-hand side."""
    solution, matrix = tree_leaves(call.result)[0], call.named("A", "LU", "input2", "self")
    return float(elements(solution) * matrix.shape[-1])


_factorisation = _dense(lambda _, m, n: m * n**2 - n**3 / 3)

_FREE = """
    arange as_strided_scatter assert_async assert_scalar assert_tensor_metadata block_diag cat
    chunk_cat clone coalesce coalesced complex constant_pad_nd convert_indices_from_coo_to_csr
    convert_indices_from_csr_to_coo copy copy_from cudnn_init_dropout_state cudnn_rnn_flatten_weight
    dense_dim diag_embed diagonal_backward diagonal_scatter dimI dimV efficientzerotensor embedding
    empty empty_like empty_strided eye fft_fftfreq fft_rfftfreq fill flip full full_like
    fused_sdp_choice gather hamming_window hann_window has_same_storage_numel im2col index
    index_copy index_fill index_select is_coalesced is_pinned is_same_size is_set_to lazy_clone
    linalg_check_errors linspace local_scalar_dense logspace masked_scatter masked_select new_empty
    new_empty_strided new_full new_ones new_zeros new_zeros_with_same_feature_meta nnz ones
    ones_like pack_padded_sequence pin_memory record_stream reflection_pad1d repeat
    repeat_interleave replication_pad1d resize roll rot90 scalar_tensor scatter select_backward
    select_scatter set slice_backward slice_scatter sparse_compressed_tensor sparse_coo_tensor
    sparse_coo_tensor_with_dims_and_tensors sparse_dim sparse_mask stack take to_copy to_dense
    to_sparse to_sparse_csr tril tril_indices triu triu_indices unsafe_index
    zero zeros zeros_like
"""
_SIMPLE = """
    adaptive_avg_pool2d adaptive_max_pool2d allclose bernoulli bincount col2im cummax cummin cumprod
    cumsum equal exponential floor_divide histc is_all_true is_any_true kthvalue max median min
    multinomial nonzero nonzero_static normal rand rand_like randint randint_like randn randn_like
    random randperm sparse_sum trace unfold_backward uniform
"""
_COMPOUND = {
    **dict.fromkeys(("addcmul", "addcdiv", "silu", "dot", "vdot", "addr", "glu"), 2),
    **dict.fromkeys(("linalg_vector_norm", "norm", "prelu_kernel", "fused_dropout"), 2),
    **dict.fromkeys(("lerp", "softplus", "native_dropout", "weight_norm_interface", "polar"), 3),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean", "fused_rms_norm", "fused_sgd"), 4),
    **dict.fromkeys(("logsumexp", "logcumsumexp", "log_sigmoid_forward", "silu_backward"), 4),
    **dict.fromkeys(("softmax", "safe_softmax", "log_softmax", "gelu"), 5),
    **dict.fromkeys(("native_layer_norm", "native_group_norm", "native_batch_norm"), 7),
    **dict.fromkeys(("cudnn_batch_norm", "fused_adagrad"), 7),
    **dict.fromkeys(("thnn_fused_lstm_cell", "thnn_fused_gru_cell"), 3),
    **dict.fromkeys(("fused_adam", "fused_adamw"), 13),
    "gelu_backward": 10,
}

_TABLE: dict[str, Formula] = {
    "mm bmm mv int_mm scaled_mm grouped_mm": lambda call: _product(*call.args[:2]),
    "addmm baddbmm addbmm addmv addmm_activation sparse_addmm": lambda c: _product(*c.args[1:3]),
    "sparse_sampled_addmm": lambda call: 2 * elements(call.args[0]) * call.args[1].shape[-1],
    "linear linear_pointwise weight_int8pack_mm": _linear,
    "linear_backward": lambda c: _gradients_wanted(c) * 2 * elements(c.args[0]) * len(c.args[2]),
    "trilinear": _trilinear,
    "cdist_forward euclidean_dist": lambda c: 3 * elements(c.result) * c.args[0].shape[-1],
    "convolution": lambda call: _convolution(call, call.result),
    "convolution_backward": lambda c: _gradients_wanted(c) * _convolution(c, c.args[0]),
    "avg_pool2d max_pool2d_with_indices": lambda c: (
        elements(tree_leaves(c.result)[0]) * math.prod(c.args[1])
    ),
    """scaled_dot_product_flash_attention_for_cpu scaled_dot_product_flash_attention
    scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention
    scaled_dot_product_fused_attention_overrideable
    scaled_dot_product_attention_math_for_mps""": _fused_attention,
    "mkldnn_rnn_layer": lambda call: _recurrence(call.args[0], call.args[1:3]),
    "cudnn_rnn lstm_mps": lambda c: _recurrence(c.args[0], c.named("weight", "params")),
    "fft_c2c fft_c2r fft_r2c": _fft,
    "sort topk unique unique2 unique_dim unique_consecutive": _sort,
    "searchsorted bucketize": lambda c: (
        elements(c.result) * c.named("sorted_sequence", "boundaries").shape[-1].bit_length()
    ),
    "index_add index_reduce scatter_add scatter_reduce put": _for_each(1, "source", "src"),
    "index_put index_put_impl": lambda c: elements(c.args[2]) * bool(c.named("accumulate")),
    "embedding_renorm": lambda call: 3 * elements(call.args[1]) * call.args[0].shape[1],
    "embedding_dense_backward": _for_each(1, "grad_output"),
    "embedding_bag embedding_bag_forward_only": lambda c: 2 * len(c.args[1]) * c.args[0].shape[1],
    "nll_loss_forward nll_loss2d_forward": _for_each(1, "target"),
    "linalg_svd linalg_pinv": _dense(_svd),
    "linalg_eigh": _dense(lambda c, m, n: (4 / 3 if c.named("compute_v") is False else 9) * n**3),
    "linalg_eig": _dense(lambda _, m, n: 25 * n**3),
    "linalg_matrix_exp": _dense(lambda _, m, n: 12 * n**3),
    "linalg_inv_ex cholesky_inverse": _dense(lambda _, m, n: 2 * n**3),
    "linalg_cholesky_ex": _dense(lambda _, m, n: n**3 / 3),
    "linalg_lu linalg_lu_factor_ex linalg_det linalg_slogdet": _factorisation,
    "geqrf linalg_householder_product": lambda call: 2 * _factorisation(call),
    "linalg_qr": lambda call: 4 * _factorisation(call),
    "linalg_solve_triangular triangular_solve": _substitution,
    "linalg_lu_solve cholesky_solve": lambda call: 2 * _substitution(call),
    "linalg_solve_ex": lambda call: _factorisation(call) + 2 * _substitution(call),
    _SIMPLE: _elementwise(1),
    **{name: _elementwise(cost) for name, cost in _COMPOUND.items()},
}
_FORMULAS = {name: formula for names, formula in _TABLE.items() for name in names.split()}
_NO_ARITHMETIC = ("profiler", "prim", "c10d", "_c10d_functional", "_dtensor", "fsdp")


def name_of(operator: Any) -> str:
    """An operator's name, which is the same for its private, in-place and `foreach` forms."""
    return str(operator.overloadpacket.__name__).removeprefix("_foreach").strip("_")


def free(call: Call) -> float:
    return 0


def formula_for(operator: Any) -> Formula | None:
    name, tags = name_of(operator), set(operator.tags)
    if operator.namespace in _NO_ARITHMETIC:
        return free
    if operator.namespace not in ("aten", "mkldnn"):
        return _registered(operator)
    if name in _FREE.split() or tags & {torch.Tag.inplace_view, torch.Tag.view_copy}:
        return free
    if name in _FORMULAS:
        return _FORMULAS[name]
    simple = is_pointwise(name) or torch.Tag.reduction in tags or "_foreach" in operator.name()
    return _elementwise(1) if simple else None


def _registered(operator: Any) -> Formula | None:
    """The formula that an operator's author has given to torch's `register_flop_formula`."""
    registry = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    formula = registry.get(operator.overloadpacket)
    return formula and (lambda call: formula(*call.args, **call.kwargs, out_val=call.result))
