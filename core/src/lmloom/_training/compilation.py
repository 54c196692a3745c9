"""torch.compile, for as long as it gives the results and the gradients of the plain function.

The two are compared on the arguments at hand: whenever the compiler has made a new graph, and now
and then besides. A comparison is undone afterwards, so it changes no number of the run.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lmloom._interfaces.batch import Batch, Layout
from lmloom._interfaces.reports import collecting
from lmloom._interfaces.state import tensors_in
from lmloom._model.recomputation import map_inputs
from lmloom._model.snapshot import Arguments, BeforePass, gradients_set_aside
from lmloom._training.experiments import with_noise_for_zeros

Method = Callable[..., Any]
Findings = dict[str, Tensor]

_LATER = 16  # Calls 1, 16, 256 and so on are compared.
_TOLERANCE, _MIXED_TOLERANCE = 1e-3, 5e-2  # of a tensor's norm


class _Differs(Exception):
    pass


class Compiled:
    """`function`, whose weights and state are in `modules`. Any failure costs only a warning.

    `wrap` is applied to it, plain or compiled, and is not compiled itself.
    """

    def __init__(
        self,
        function: Method,
        modules: Mapping[str, nn.Module],
        wrap: Callable[[Method], Method] | None = None,
    ) -> None:
        wrap = wrap or (lambda function: function)
        self.plain, self.modules = wrap(function), modules
        self.compiled: Method | None = wrap(_compiler_settings()(torch.compile(function)))
        self.calls, self.due, self.graphs = 0, 1, 0
        weights = (weight for module in modules.values() for weight in module.parameters())
        self.device = next(weights, torch.empty(0)).device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.compiled is None or is_in_torch_dispatch_mode():  # as when FLOPs are counted
            return self.plain(*args, **kwargs)
        state, given = BeforePass(self.device, *self.modules.values()), Arguments(args, kwargs)

        def rewind() -> None:
            state.restore()
            given.restore()

        self.calls += 1
        try:
            return self._call(self.compiled, args, kwargs, rewind)
        except Exception as error:
            if given.are_overwritten:
                raise
            reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        rewind()
        result = self.plain(*args, **kwargs)  # If the part is at fault, this raises its error.
        self.compiled = None
        warnings.warn(f"training goes on without torch.compile: {reason}", stacklevel=1)
        return result

    def _call(self, compiled: Method, args: Any, kwargs: Any, rewind: Callable[[], None]) -> Any:
        if self.calls < self.due and self.graphs == _graphs_made():
            with contextlib.suppress(_NewGraph), _proven_graphs_only(), collecting(pass_on=1):
                return compiled(*args, **kwargs)
        if self.calls >= self.due:
            self.due *= _LATER
        found, weights = [], self._named(nn.Module.named_parameters).values()
        for function in (self.plain, compiled):
            rewind()
            with with_noise_for_zeros(weights), gradients_set_aside(weights):
                found.append(self._findings(function, args, kwargs))
        rewind()
        self.graphs = _graphs_made()
        _compare(*found, mixed=torch.is_autocast_enabled(self.device.type))
        with collecting(pass_on=1):
            return compiled(*args, **kwargs)

    def _findings(self, function: Method, args: Any, kwargs: Any) -> Findings:
        """All that a call gives and leaves behind, and the gradient of a random mixture of it."""
        leaves: list[Tensor] = []

        @functools.cache
        def apart(tensor: Tensor) -> Tensor:
            """No gradient may reach the graph of the real pass."""
            if not tensor.requires_grad or isinstance(tensor, nn.Parameter):
                return tensor
            leaves.append(tensor.detach().requires_grad_())
            return leaves[-1].clone()

        args, kwargs = map_inputs(apart, (args, kwargs))
        given = Arguments(args, kwargs)
        with collecting(pass_on=None) as reports:
            result = function(*args, **kwargs)
        if given.are_overwritten:
            raise _Differs("a layer overwrites its input")
        carried = [each.carry.after for each in args if isinstance(each, Batch) and each.carry]
        outputs = tensors_in(result, carried, [weight * value for _, value, weight in reports])
        memos = [each.memo for each in args if isinstance(each, Layout)]
        shared = [tensor for tensor in tensors_in(memos) if tensor.requires_grad]
        found = {f"output {index}": tensor for index, tensor in enumerate(outputs + shared)}

        weights = self._named(nn.Module.named_parameters)
        inputs = {name: weight for name, weight in weights.items() if weight.requires_grad}
        inputs |= {f"input {index}": leaf for index, leaf in enumerate(leaves)}
        gradients = _gradients([*found.values()], [*inputs.values()])
        found |= {f"the gradient of {name}": g for name, g in zip(inputs, gradients, strict=True)}
        found |= {name: b.clone() for name, b in self._named(nn.Module.named_buffers).items()}
        return {name: tensor.detach() for name, tensor in found.items()}

    def _named(self, members: Callable[..., Iterator[tuple[str, Tensor]]]) -> dict[str, Tensor]:
        pairs = (pair for name, module in self.modules.items() for pair in members(module, name))
        return dict(pairs)


def _graphs_made() -> int:
    """By any function. Layers of one class share their graphs, and each has to check them."""
    count: int = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return count


class _NewGraph(Exception):
    pass


@contextlib.contextmanager
def _proven_graphs_only() -> Iterator[None]:
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            yield
    except RuntimeError as error:
        if "fail_on_recompile" in str(error):
            raise _NewGraph from None
        raise


@contextlib.contextmanager
def _compiler_settings() -> Iterator[None]:
    """Compiled code draws the plain random numbers, and its backward pass compiles at once."""
    from torch._functorch import config as autograd  # They take seconds to import.
    from torch._inductor import config as inductor

    with contextlib.ExitStack() as stack:
        stack.enter_context(inductor.patch(fallback_random=True))
        stack.enter_context(autograd.patch(force_non_lazy_backward_lowering=True))
        if torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            # A failure to compile torch.func leaves them off, and recomputing needs them.
            stack.callback(torch._C._autograd._saved_tensors_hooks_enable)
        yield


def _gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    outputs, generator = [each for each in outputs if each.requires_grad], torch.Generator()
    if not (outputs and inputs):
        return [torch.zeros_like(each) for each in inputs]
    mixture = [torch.randn(each.shape, generator=generator).to(each) for each in outputs]
    return torch.autograd.grad(outputs, inputs, mixture, materialize_grads=True)


def _compare(plain: Findings, compiled: Findings, *, mixed: bool) -> None:
    """A gradient that should be zero is all rounding, so the others set a floor to its scale."""
    if [(k, v.shape) for k, v in plain.items()] != [(k, v.shape) for k, v in compiled.items()]:
        raise _Differs("it gives other outputs than the plain pass")
    sizes = {name: _norm(tensor) for name, tensor in plain.items()}
    gradients = [size for name, size in sizes.items() if name.startswith("the gradient")]
    for name, size in sizes.items():
        floor = 1e-3 * max(gradients) if name.startswith("the gradient") else 0.0
        expected, found = (each[name].to_dense().float() for each in (plain, compiled))
        tolerance = _MIXED_TOLERANCE if mixed else _TOLERANCE
        close = _norm(found - expected) <= tolerance * max(size, floor)
        if not (close and found.isfinite().equal(expected.isfinite())):
            raise _Differs(f"{name} differs from that of the plain pass")


def _norm(tensor: Tensor) -> float:
    return float(tensor.to_dense().float().nan_to_num(0, 0, 0).norm())
